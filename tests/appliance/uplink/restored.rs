//! An uplink whose box is replaced from a backup.

use super::*;
use crate::backup::{back_up, restore};

#[test]
fn it_sends_all_that_is_new_though_upstream_is_past_the_restored_end() {
    for (flags, told) in
        [(&[][..], "restored from a backup"), (&["--metadata-only"], "goes on at offset 2")]
    {
        let (centre, disks) = (Centre::start(), Disks::new());
        let mut site = centre.site("");
        let topic = site.connect().create_topic("t", 1, &[]);
        write(&site, &topic, "a");
        drained(&site);
        centre.wire.cut();
        write(&site, &topic, "b");
        back_up(&site, &disks, flags).unwrap();
        write(&site, &topic, "c d");
        centre.mend();
        site.run(&["reload"]).unwrap();
        drained(&site);
        site.kill();

        centre.wire.cut();
        restore(&disks, "a").unwrap();
        let site = Broker::builder().shards(1).config(centre.uplink("")).data_dir(disks.path("a"));
        let site = site.start();
        write(&site, &topic, "x y z");
        centre.mend();
        let again = if flags.is_empty() { " b" } else { "" };
        centre.await_values(&site, "t", &format!("a b c d{again} x y z"));
        await_log(&site, told);
    }
}
