//! Backups that are interrupted or damaged, and directories that hold something else.

use super::*;

#[test]
fn an_interrupted_backup_is_refused_by_name_and_leaves_the_one_before_it_whole() {
    let (disks, broker) = (Disks::new(), Broker::builder().shards(1).start());
    let (topic, mut c) = (broker.fill("t", 1, 200, &[]), broker.connect());
    let first = Halted::backup(&broker, &disks);
    assert_says(back_up(&broker, &disks, &[]), "another weirlog is using it");
    drop(first);
    assert_says(restore(&disks, "a"), "backup\": the backup was interrupted");
    assert!(!disks.path("a").exists());

    back_up(&broker, &disks, &[]).unwrap();
    (0..3).for_each(|_| _ = c.produce(&topic, 0, batch(&[vec![1; 900_000]])));
    let second = Halted::backup(&broker, &disks);
    second.signal(rustix::process::Signal::INT);
    assert_says(second.finish(), "interrupted");
    assert_eq!(restored(&disks, "a").connect().fetch_all(&topic, 0).len(), 200);
    back_up(&broker, &disks, &[]).unwrap();
    assert!(restored(&disks, "b").connect().fetch_all(&topic, 0) == c.fetch_all(&topic, 0));
}

#[test]
fn damage_to_any_file_is_refused_by_name_and_no_broker_starts_on_the_attempt() {
    let disks = Disks::new();
    let mut broker = disks.broker("a", "").shards(1).start();
    let topic = broker.fill("t", 1, 10, &[]);
    back_up(&broker, &disks, &[]).unwrap();
    broker.stop();
    let check = || weirlog(&["restore", "--check", &disks.text("backup")]);
    let mut files = files_in(&disks.path("backup"));
    files.sort_by_key(|file| file.metadata().unwrap().len());
    assert!(files.len() >= 4);
    for file in &files {
        let (sound, name) = (fs::read(file).unwrap(), file.to_str().unwrap());
        let mut flipped = sound.clone();
        flipped[sound.len() / 2] ^= 1;
        for damaged in [&flipped[..], &sound[..sound.len() - 1]] {
            fs::write(file, damaged).unwrap();
            assert_says(check(), &format!("{name}\" is damaged"));
        }
        fs::remove_file(file).unwrap();
        assert_says(check(), if name.ends_with("manifest") { "no manifest" } else { name });
        fs::write(file, sound).unwrap();
    }
    assert!(check().unwrap().starts_with("The backup is sound: 1 topic with 1 partition"));

    fs::remove_dir_all(disks.path("a")).unwrap();
    let (segment, sound) = files.last().map(|file| (file, fs::read(file).unwrap())).unwrap();
    fs::write(segment, vec![0; sound.len()]).unwrap();
    assert_says(restore(&disks, "a"), "t-0: ");
    assert!(broker.failed_start().contains("a restore into it has not finished"));
    fs::write(segment, sound).unwrap();
    restore(&disks, "a").unwrap();
    broker.restart();
    assert_eq!(broker.connect().fetch_all(&topic, 0).len(), 10);
}

#[test]
fn nothing_that_is_not_ours_to_replace_is_overwritten() {
    let disks = Disks::new();
    let (mut broker, other) = (disks.broker("a", "").start(), Broker::builder().shards(1).start());
    let topic = broker.fill("t", 1, 2, &[]);
    assert_says(broker.run(&["backup", &disks.text("no/mount")]), "above it does not exist");
    assert_says(broker.run(&["backup", &disks.text("")]), "it holds \"a\" and no backup");
    assert_says(restore(&disks, "b"), "there is no such directory");
    back_up(&broker, &disks, &[]).unwrap();
    assert_says(back_up(&other, &disks, &["--overwrite"]), "the backup of another node");
    assert_says(back_up(&broker, &disks, &["--metadata-only"]), "would remove");
    assert_says(restore(&disks, "a"), "another weirlog is using it");

    // A box that has gone back to this backup must not cost the later one its records.
    let older = restored(&disks, "b");
    broker.connect().produce(&topic, 0, batch(&["later"]));
    back_up(&broker, &disks, &[]).unwrap();
    older.connect().produce(&topic, 0, batch(&["other"]));
    assert_says(back_up(&older, &disks, &[]), "holds records of t-0 that the broker has lost");
    back_up(&older, &disks, &["--overwrite"]).unwrap();
    let newest = restored(&disks, "c");
    assert!(newest.connect().fetch_all(&topic, 0) == older.connect().fetch_all(&topic, 0));
    assert!(back_up(&newest, &disks, &[]).unwrap()["copied_bytes"].as_u64() < Some(1000));

    broker.stop();
    assert_says(restore(&disks, "a"), "a restore overwrites nothing");
    assert_says(back_up(&broker, &disks, &[]), "no broker answers");
}

#[test]
fn a_link_in_the_backup_leads_to_no_other_directory() {
    let (disks, broker) = (Disks::new(), Broker::builder().shards(1).start());
    broker.fill("t", 1, 2, &[]);
    back_up(&broker, &disks, &[]).unwrap();
    let (files, outside) = (disks.path("backup/files"), disks.path("outside"));
    let log_dir = files_in(&files)[0].parent().unwrap().to_owned();
    for linked in [&files, &log_dir] {
        fs::write(log_dir.join("other.log"), "not ours").unwrap();
        fs::rename(linked, &outside).unwrap();
        std::os::unix::fs::symlink(&outside, linked).unwrap();
        let before = files_in(&outside);
        assert_says(back_up(&broker, &disks, &["--full"]), "is a symbolic link");
        assert_eq!(files_in(&outside), before);
        fs::remove_file(linked).unwrap();
        fs::rename(&outside, linked).unwrap();
    }
}

#[test]
fn a_restore_that_had_all_but_finished_names_a_remedy_that_works() {
    let disks = Disks::new();
    let mut broker = disks.broker("ab", "").start();
    let topic = broker.fill("t", 1, 2, &[]);
    back_up(&broker, &disks, &[]).unwrap();
    broker.stop();
    let empty_all = || ["a", "b"].map(|name| fs::remove_dir_all(disks.path(name)).unwrap());
    empty_all();
    restore(&disks, "ab").unwrap();
    fs::write(disks.path("b/restoring"), "").unwrap();
    assert!(broker.failed_start().contains("first empty all the directories of that restore"));
    empty_all();
    assert_eq!(restored(&disks, "ab").connect().fetch_all(&topic, 0).len(), 2);
}
