//! These tests cover the rule files that users write.

use serde_json::json;
use sluice_test_kit::prelude::*;

use crate::must_gather::{MustGather, config_map};
use crate::run::{WorkDir, assert_finds};

pub fn all() -> Vec<Test> {
    tests![&[];
        the_manuals_rules_work_and_explain_themselves,
        a_rule_that_hides_nothing_is_reported,
        a_mistyped_rule_is_an_error,
    ]
}

const WITH_RULES: &str = "diff fresh updated --rules rules.toml";

fn manuals_rules() -> &'static str {
    let (_, section) = include_str!("../../docs/how-to/skew.md").split_once("\n## Rules").unwrap();
    section.split("```").nth(1).unwrap().trim_start_matches("toml")
}

fn the_manuals_rules_work_and_explain_themselves() {
    let (mut fresh, mut updated) = (MustGather::fresh(), MustGather::updated());
    fresh.put(config_map("backup/state", json!({"lastRun": "monday", "format": "v2"})));
    updated.put(config_map("backup/state", json!({"lastRun": "friday", "format": "v1"})));
    fresh.put(config_map("backup/plan-1f3a", json!({})));
    updated.put(config_map("backup/plan-77c0", json!({})));
    let dir = WorkDir::with(&fresh, &updated);
    assert_says(&dir.exits(1, "diff fresh updated").stdout, "4 findings");

    dir.write("rules.toml", manuals_rules());
    assert_finds(&dir.report(WITH_RULES), &["changed ConfigMap state data.format"]);
    let run = dir.exits(1, &format!("{WITH_RULES} --explain"));
    assert_says(&run.stdout, "Each run rewrites it.\n      ConfigMap backup/state data.lastRun");
    assert_eq!(run.stderr, "");
    assert_says(&dir.exits(1, "check updated --rules rules.toml").stdout, "exposed Risk OldBackupFormat");
}

fn a_rule_that_hides_nothing_is_reported() {
    let dir = WorkDir::with(&MustGather::fresh(), &MustGather::updated());
    dir.write("rules.toml", manuals_rules());
    assert_says(&dir.exits(0, WITH_RULES).stderr, "the rule \"Each run rewrites it.\" hid nothing");
}

fn a_mistyped_rule_is_an_error() {
    let dir = WorkDir::with(&MustGather::fresh(), &MustGather::updated());
    for (right, wrong, says) in [
        ("version = 1", "", "rules.toml has no version"),
        ("version = 1", "version = 2\n[[novelty]]", "has format 2"),
        ("[[field]]", "[[feild]]", "unknown field `feild`"),
        ("namespaces", "namespace", "unknown field `namespace`"),
        ("\"ignore\"", "\"ignored\"", "unknown variant `ignored`"),
        ("\"ConfigMap\"", "\"configmaps\"", "`configmaps` is not a kind"),
        ("data.lastRun", "data..lastRun", "has an empty step"),
        ("data.lastRun", "data[0]", "is not KEY=VALUE"),
        ("[\"data.lastRun\"]", "[]", "has no paths"),
        ("Each run rewrites it.", " ", "the reason is empty"),
        ("[0-9a-f]", "[0-9a-f", "unclosed character class"),
        ("plan-<id>", "$1", "which its pattern lacks"),
        ("born_before = \"4.12\"", "born_before = \"old\"", "`old` is not a version"),
        ("born_before = \"4.12\"", "trait = { name = \"cloud\", is = \"AWS\" }", "there is no trait `cloud`"),
    ] {
        assert_says(manuals_rules(), right);
        dir.write("rules.toml", manuals_rules().replace(right, wrong));
        dir.refuses(WITH_RULES, says);
    }
}
