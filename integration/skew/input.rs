//! These tests cover archives, foreign and damaged files, and the limits on input.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;

use flate2::write::GzEncoder;
use liblzma::write::XzEncoder;
use serde_json::json;
use sluice_test_kit::prelude::*;
use walkdir::WalkDir;

use crate::must_gather::{MustGather, config_map};
use crate::run::{WorkDir, assert_finds, diff};

pub fn all() -> Vec<Test> {
    tests![&[];
        every_kind_of_archive_reads_like_its_folder,
        a_cut_archive_is_refused,
        an_archives_paths_never_reach_the_disk,
        foreign_files_are_passed_over,
        files_saved_on_windows_or_linked_read_the_same,
        a_damaged_file_makes_the_run_incomplete_and_the_report_is_still_written,
        a_damaged_file_whose_objects_are_elsewhere_is_only_a_warning,
        what_is_no_must_gather_is_refused,
        input_past_a_limit_is_refused,
    ]
}

const LIST: &str = "updated/namespaces/app/core/configmaps.yaml";
const SKEW: &[&str] = &["changed ConfigMap settings data.mode"];

fn skewed() -> WorkDir {
    let mut updated = MustGather::updated();
    updated.get("ConfigMap", "app/settings")["data"]["mode"] = "slow".into();
    WorkDir::with(&MustGather::fresh(), &updated)
}

fn tar(dir: &WorkDir) -> tar::Builder<Vec<u8>> {
    let mut tar = tar::Builder::new(Vec::new());
    tar.append_dir_all(format!("must-gather.local.1/{}", "image-".repeat(30)), dir.path("updated")).unwrap();
    tar
}

fn archives(dir: &WorkDir) -> [Vec<u8>; 4] {
    let tar = tar(dir).into_inner().unwrap();
    let (mut gz, mut xz) = (GzEncoder::new(Vec::new(), Default::default()), XzEncoder::new(Vec::new(), 1));
    gz.write_all(&tar).unwrap();
    xz.write_all(&tar).unwrap();
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    for entry in WalkDir::new(dir.path("updated")).into_iter().flatten().filter(|it| it.path().is_file()) {
        let name = entry.path().strip_prefix(dir.path("")).unwrap().to_str().unwrap();
        zip.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        zip.write_all(&fs::read(entry.path()).unwrap()).unwrap();
    }
    [tar, gz.finish().unwrap(), xz.finish().unwrap(), zip.finish().unwrap().into_inner()]
}

fn every_kind_of_archive_reads_like_its_folder() {
    let dir = skewed();
    let expected = dir.report("diff fresh updated");
    assert_finds(&expected, SKEW);
    for archive in archives(&dir) {
        // CI systems call a gzipped archive must-gather.tar, so the name says nothing about the format.
        dir.write("must-gather.tar", archive);
        assert_eq!(dir.report("diff fresh must-gather.tar")["findings"], expected["findings"]);
    }
}

fn a_cut_archive_is_refused() {
    let dir = skewed();
    for archive in archives(&dir) {
        for length in [archive.len() / 2, archive.len().saturating_sub(1024).max(archive.len() * 9 / 10)] {
            dir.write("cut", &archive[..length]);
            dir.refuses("diff fresh cut", "cannot read cut: the archive is damaged or cut short");
        }
    }
}

fn an_archives_paths_never_reach_the_disk() {
    let dir = skewed();
    let mut tar = tar(&dir);
    let mut header = tar::Header::new_gnu();
    let name = b"fresh/../escaped";
    header.as_old_mut().name[..name.len()].copy_from_slice(name);
    header.set_size(1);
    header.set_cksum();
    tar.append(&header, &b"x"[..]).unwrap();
    dir.write("odd.tar", tar.into_inner().unwrap());
    let count = || WalkDir::new(dir.path("")).into_iter().count();
    let before = count();
    assert_finds(&dir.report("diff fresh odd.tar"), SKEW);
    assert_eq!(count(), before);
}

fn foreign_files_are_passed_over() {
    let dir = skewed();
    let folder = "updated/namespaces/app/core";
    let before_the_edit = dir.read(LIST).replace("slow", "fast");
    for name in ["configmaps.bak.yaml", "configmaps (1).yaml", "configmaps.yaml~", "#configmaps.yaml#"] {
        dir.write(&format!("{folder}/{name}"), &before_the_edit);
    }
    for name in [".configmaps.yaml.swp", "._configmaps.yaml", ".DS_Store", "Thumbs.db"] {
        dir.write(&format!("{folder}/{name}"), b"\0\xff\xfe");
    }
    dir.write(&format!("{folder}/notes.yaml"), "todo: look at this\n");
    dir.write("updated/namespaces/app/pods/p/c/c/logs/current.log", "");
    symlink("nowhere", dir.path(&format!("{folder}/.#configmaps.yaml"))).unwrap();
    assert_eq!(dir.exits(1, "diff fresh updated").stderr, "");
    assert_finds(&dir.report("diff fresh updated"), SKEW);
}

fn files_saved_on_windows_or_linked_read_the_same() {
    let dir = skewed();
    dir.write("elsewhere", format!("\u{feff}{}", dir.read(LIST).replace('\n', "\r\n")));
    fs::remove_file(dir.path(LIST)).unwrap();
    symlink(dir.path("elsewhere"), dir.path(LIST)).unwrap();
    assert_finds(&dir.report("diff fresh updated"), SKEW);
}

fn a_damaged_file_makes_the_run_incomplete_and_the_report_is_still_written() {
    let dir = skewed();
    let whole = dir.read(LIST);
    let at_a_line = whole.find("    peer").unwrap();
    for damaged in ["", "---\n", &whole[..at_a_line], &whole[..at_a_line + 15], "items: [\n", "\0\0\0\0"] {
        dir.write(LIST, damaged);
        let run = dir.exits(2, "diff fresh updated --junit junit.xml");
        assert_says(&run.stderr, "warning: updated: namespaces/app/core/configmaps.yaml: it ");
        assert_says(&run.stderr, "--allow-incomplete");
        assert_says(&run.stdout, "0 findings");
        assert_says(&dir.read("junit.xml"), "errors=\"1\"");
    }
    let report = dir.report("diff fresh updated --allow-incomplete");
    assert_finds(&report, &[]);
    assert_eq!(report["not_collected"][0]["name"], "settings");
}

fn a_damaged_file_whose_objects_are_elsewhere_is_only_a_warning() {
    let dir = WorkDir::with(&MustGather::fresh(), &MustGather::updated());
    let files = ["namespaces/app/core/configmaps/settings.yaml", "namespaces/app/core/events.yaml"];
    files.iter().for_each(|file| dir.write(&format!("updated/{file}"), ""));
    let run = dir.exits(0, "diff fresh updated");
    files.iter().for_each(|file| assert_says(&run.stderr, &format!("{file}: it is empty")));
}

fn what_is_no_must_gather_is_refused() {
    let dir = skewed();
    dir.write("other/namespaces/readme.txt", "hello");
    dir.refuses("diff fresh other", "cannot read other: it is not a must-gather");
    dir.refuses("check other", "it is not a must-gather");
    dir.refuses("check other/namespaces/readme.txt", "neither a folder nor a tar");
    dir.refuses("check absent", "cannot read absent: No such file");
    dir.refuses("check .", "it holds must-gathers of 2 clusters");
}

fn input_past_a_limit_is_refused() {
    let dir = skewed();
    let level = |n: usize| format!("a{}: &a{} [{}]\n", n + 1, n + 1, vec![format!("*a{n}"); 9].join(","));
    dir.write(LIST, format!("a0: &a0 x\n{}", (0..12).map(level).collect::<String>()));
    dir.refuses("diff fresh updated", "aliases expand beyond the limit of 4 MiB");
    dir.write(LIST, format!("{}x\n", "- ".repeat(100_000)));
    dir.refuses("diff fresh updated", "deeper than the limit of 200 levels");
    File::create(dir.path(LIST)).unwrap().set_len(257 << 20).unwrap();
    dir.refuses("diff fresh updated", "larger than the limit of 256 MiB");

    let mut header = tar::Header::new_gnu();
    header.set_size(65 << 30);
    header.set_cksum();
    dir.write("huge.tar", header.as_bytes());
    dir.refuses("check huge.tar", "limit of 64 GiB");
    let mut tar = tar::Builder::new(Vec::new());
    header.set_size(0);
    tar.append_data(&mut header, "n".repeat(2 << 20), std::io::empty()).unwrap();
    dir.write("long.tar", tar.into_inner().unwrap());
    dir.refuses("check long.tar", "limit of 1 MiB");

    // A document that is nested too deeply inside a string is compared as text.
    let (mut fresh, mut updated) = (MustGather::fresh(), MustGather::updated());
    fresh.put(config_map("app/deep", json!({"d": "{}"})));
    updated.put(config_map("app/deep", json!({"d": "{\"a\":".repeat(10_000)})));
    assert_finds(&diff(&fresh, &updated), &["changed ConfigMap deep data.d"]);
}
