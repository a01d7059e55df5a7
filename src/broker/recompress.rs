//! Gives a batch its topic's codec: on the shard if that is quick, and otherwise on an I/O thread.

use tokio::sync::SemaphorePermit;

use super::Broker;
use crate::config::topic::Settings;
use crate::record::{Checked, Codec, Invalid, Levels};

/// The most work that a shard does itself, about a quarter of a millisecond. Handing a batch to a
/// thread and back costs a third of that.
const WORK_ON_SHARD: usize = 256 << 10;

/// From here on, zstd's tables for one batch take tens of MiB.
const ZSTD_LEVEL_HUNGRY: i32 = 10;

pub(super) struct Recompressed<'a> {
    pub batch: Checked,
    /// Held if the batch grew while memory was short. No other may until this one is durable.
    pub overdraft: Option<SemaphorePermit<'a>>,
}

impl Broker {
    pub(super) async fn recompress(
        &self,
        batch: Checked,
        codec: Codec,
        settings: &Settings,
    ) -> Result<Recompressed<'_>, Invalid> {
        let (shared, levels, size) = (&self.shared, settings.levels, batch.size());
        let source = batch.header().codec().unwrap_or_default();
        let work = batch.plain_bytes() * (unpacking_work(source) + packing_work(codec, levels));
        let thread = match work > WORK_ON_SHARD {
            true => shared.recompressors.acquire().await.ok(),
            false => None,
        };
        let overdraws = source != Codec::None && !shared.memory.has_room();
        let is_hungry =
            thread.is_some() && codec == Codec::Zstd && levels.zstd >= ZSTD_LEVEL_HUNGRY;
        let alone = match overdraws || is_hungry {
            true => shared.large_check.acquire().await.ok(),
            false => None,
        };
        let limit = settings.max_message_bytes;
        let recompress = move || batch.recompress(codec, levels, limit);
        let batch = if thread.is_some() {
            self.shard.io.run(recompress).await?
        } else {
            self.fairness.count(work);
            recompress()?
        };
        Ok(Recompressed { overdraft: alone.filter(|_| overdraws && batch.size() > size), batch })
    }
}

/// Roughly, nanoseconds for each plain byte.
fn unpacking_work(codec: Codec) -> usize {
    match codec {
        Codec::None => 0,
        Codec::Snappy | Codec::Lz4 | Codec::Zstd => 1,
        Codec::Gzip => 2,
    }
}

fn packing_work(codec: Codec, levels: Levels) -> usize {
    match codec {
        Codec::None => 1,
        Codec::Snappy => 2,
        Codec::Lz4 if levels.lz4 == Levels::default().lz4 => 2,
        Codec::Zstd if levels.zstd <= 4 => 4,
        Codec::Gzip if levels.gzip <= 6 => 16,
        Codec::Zstd if levels.zstd < ZSTD_LEVEL_HUNGRY => 32,
        Codec::Gzip | Codec::Lz4 => 128,
        Codec::Zstd => 512,
    }
}
