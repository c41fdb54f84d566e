//! `sluice skew` compares must-gathers, and the nodes of a fleet.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;
use sluice_api::name::{ClusterName, PoolName};
use sluice_api::refusal::some_of;
use sluice_node::output::{Format, joined, note};
use sluice_node::{Exit, Global, block_on};
use sluice_rules::Rules;
use sluice_rules::fleet::{Fleet, Group};
use sluice_skew::Difference;
use sluice_skew::exceptions::{self, Exception};
use sluice_skew::report::{SkewReport, html, junit, text};

#[derive(Subcommand)]
pub enum Command {
    /// Compare the must-gathers of a fresh cluster and an updated one
    #[command(
        after_help = "Example:\n  sluice skew diff fresh/ updated.tar.gz --exceptions skew.toml --html skew.html"
    )]
    Diff {
        /// A folder, or a tar, tar.gz, tar.xz or zip archive
        fresh: PathBuf,
        /// The same, of a cluster that was updated to that release
        updated: PathBuf,
        #[command(flatten)]
        inputs: Inputs,
        #[command(flatten)]
        outputs: Outputs,
    },
    /// Look for known born-in risks in one must-gather
    #[command(after_help = "Example:\n  sluice skew check must-gather.local.123/")]
    Check {
        /// A folder, or a tar, tar.gz, tar.xz or zip archive
        gather: PathBuf,
        #[command(flatten)]
        inputs: Inputs,
        #[command(flatten)]
        outputs: Outputs,
    },
    /// Print exceptions for the findings that have none
    #[command(
        after_help = "Example:\n  sluice skew draft fresh/ updated/ --owner storage-team --expires 2030-01-31"
    )]
    Draft {
        /// FRESH and UPDATED for the findings of `diff`, or one must-gather for those of `check`
        #[arg(required = true, num_args = 1..=2)]
        gathers: Vec<PathBuf>,
        #[command(flatten)]
        inputs: Inputs,
        /// Who answers for them
        #[arg(long)]
        owner: Option<String>,
        /// Why they are accepted
        #[arg(long)]
        reason: Option<String>,
        /// Where they are tracked
        #[arg(long)]
        link: Option<String>,
        /// The last day on which they hold
        #[arg(long, value_name = "YYYY-MM-DD")]
        expires: Option<Date>,
    },
    /// Group the coordinator's nodes by boot image, bootloader, cgroups, kernel arguments and /boot size
    #[command(after_help = "Example:\n  sluice skew fleet --cluster edge-7")]
    Fleet {
        /// Only this cluster's
        #[arg(long)]
        cluster: Option<ClusterName>,
        /// Only this pool's
        #[arg(long)]
        pool: Option<PoolName>,
        /// Rules to add to the built-in ones; may be repeated
        #[arg(long, value_name = "FILE")]
        rules: Vec<PathBuf>,
    },
}

#[derive(Args)]
pub struct Inputs {
    /// Findings that were reviewed and accepted
    #[arg(long, value_name = "FILE")]
    exceptions: Option<PathBuf>,
    /// Rules to add to the built-in ones; may be repeated
    #[arg(long, value_name = "FILE")]
    rules: Vec<PathBuf>,
    /// Do not exit 2 when a damaged file leaves objects unread
    #[arg(long)]
    allow_incomplete: bool,
}

#[derive(Args)]
pub struct Outputs {
    /// List everything, and say why each ignored difference was ignored
    #[arg(long)]
    explain: bool,
    /// Also write the report as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Also write the report as one HTML page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

impl Command {
    pub fn run(self, global: &Global) -> Result<Exit> {
        match self {
            Self::Diff { fresh, updated, inputs, outputs } => {
                let report =
                    inputs.review(|rules| sluice_skew::diff([&fresh, &updated], rules, outputs.explain))?;
                outputs.write(&report, &inputs, global.output)
            }
            Self::Check { gather, inputs, outputs } => outputs.write(
                &inputs.review(|rules| sluice_skew::check(&gather, rules))?,
                &inputs,
                global.output,
            ),
            Self::Draft { gathers, inputs, owner, reason, link, expires } => {
                ensure!(global.output == Format::Table, "exceptions are TOML\n  Leave out --output.");
                let report = inputs.review(|rules| match &gathers[..] {
                    [fresh, updated] => sluice_skew::diff([fresh, updated], rules, false),
                    _ => sluice_skew::check(&gathers[0], rules),
                })?;
                inputs.require_complete(&report)?;
                let [owner, reason, link] = [owner, reason, link].map(Option::unwrap_or_default);
                let template =
                    Exception { id: String::new(), finding: String::new(), owner, reason, link, expires };
                let draft = exceptions::draft(&report.findings, &template, inputs.exceptions.is_none())?;
                Format::Table.print(&draft, String::clone)?;
                Ok(Exit::Done)
            }
            Self::Fleet { cluster, pool, rules } => block_on(async {
                let rules = Rules::load(&rules)?;
                let mut nodes = global.client()?.nodes(&Default::default()).await?;
                nodes.retain(|node| {
                    cluster.iter().all(|it| *it == node.cluster) && (pool.is_none() || pool == node.pool)
                });
                let fleet = Fleet::of_enrolled(&nodes, &rules);
                ensure!(
                    fleet.groups.len() + fleet.unreported.len() > 0,
                    "no enrolled node matches\n  `sluice node list` shows the nodes, their clusters and their pools."
                );
                global.output.print(&fleet, describe_fleet)?;
                Ok(Exit::done_if(!fleet.has_skew()))
            }),
        }
    }
}

fn describe_fleet(fleet: &Fleet) -> String {
    let groups = fleet.groups.iter().map(|group @ Group { nodes, profile, differences, risks }| {
        let title = group.title();
        let mut lines = vec![format!("{title}: {} ({})", some_of(nodes), nodes.len())];
        if differences.is_empty() {
            lines
                .extend(profile.facts.iter().map(|(name, it)| format!("{} is {it}", name.replace('_', " "))));
            lines.push(format!("the kernel has {}", joined(&profile.kernel_arguments)));
        }
        lines.extend(differences.iter().cloned().chain(risks.iter().map(|risk| format!("risk {risk}"))));
        lines.join("\n  ")
    });
    let unreported =
        (!fleet.unreported.is_empty()).then(|| format!("No host facts: {}", some_of(&fleet.unreported)));
    groups.chain(unreported).collect::<Vec<_>>().join("\n\n")
}

impl Inputs {
    fn review(
        &self,
        find: impl FnOnce(&Rules) -> Result<(SkewReport, Vec<Difference>)>,
    ) -> Result<SkewReport> {
        let exceptions = self.exceptions.as_deref().map(exceptions::load).transpose()?.unwrap_or_default();
        let (mut report, differences) = find(&Rules::load(&self.rules)?)?;
        report.review(differences, &exceptions, Offset::UTC.to_datetime(Timestamp::now()).date())?;
        for warning in report.damage().map(|(line, _)| line).chain(report.warnings.clone()) {
            note(format_args!("warning: {warning}"));
        }
        Ok(report)
    }

    fn require_complete(&self, report: &SkewReport) -> Result<()> {
        ensure!(
            self.allow_incomplete || !report.damage().any(|(_, damage)| damage.leaves_gap),
            "the result is incomplete, because some objects could not be read\n  \
             Gather again, or accept that with --allow-incomplete."
        );
        Ok(())
    }
}

impl Outputs {
    fn write(&self, report: &SkewReport, inputs: &Inputs, format: Format) -> Result<Exit> {
        let save = |path: &Path, text| {
            fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
        };
        format.print(report, |report| text::render(report, self.explain))?;
        if let Some(path) = &self.junit {
            save(path, junit::render(report, inputs.allow_incomplete)?)?;
        }
        if let Some(path) = &self.html {
            save(path, html::render(report))?;
        }
        inputs.require_complete(report)?;
        Ok(Exit::done_if(!report.fails()))
    }
}
