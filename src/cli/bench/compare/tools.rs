//! The `tools` rows of a comparison: the performance tools of Kafka and of librdkafka. Each is
//! timed whole, from outside, beside the CPU time that it costs the broker.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::super::readings::{Metric, Reading};
use super::super::usage;
use super::super::workload::{Preset, Workload};
use super::contender::Contender;
use super::features::Turns;
use super::host::Process;
use super::kafka::Kafka;

const RATE: Metric = Metric::new("mb_per_s", "MB/s");
const CPU: Metric = Metric::new("cpu_s_per_gib", "broker CPU s/GiB");
const RECORD_BYTES: u64 = 1024;
const RUN_BYTES_MAX: u64 = 2 << 30;

pub async fn measure(mut turns: Turns<'_>, kafka: &Kafka) -> Result<()> {
    let args = turns.args;
    let records = args.max_bytes.min(RUN_BYTES_MAX) / RECORD_BYTES;
    let workload = Workload { partitions: 16, ..Preset::Stream.workload() };
    let measure = async |contender: &Contender, _| {
        let mut readings = Vec::new();
        let mut pairs = vec![(["ProducerPerformance", "ConsumerPerformance"], None)];
        let titles = ["rdkafka_performance -P", "rdkafka_performance -C"];
        pairs.extend(args.rdkafka_performance.iter().map(|path| (titles, Some(path))));
        for ([writer, reader], rdkafka) in pairs {
            let mut target = contender.new_target(workload).await?;
            let (address, topic) = (contender.address(), target.name().to_owned());
            let lines = match rdkafka {
                None => [
                    format!(
                        "--bootstrap-server {address} --topic {topic} --num-records {records} \
                         --record-size {RECORD_BYTES} --throughput -1"
                    ),
                    format!("--bootstrap-server {address} --topic {topic} --num-records {records}"),
                ],
                Some(_) => [
                    format!("-P -q -b {address} -t {topic} -c {records} -s {RECORD_BYTES} -a -1"),
                    format!(
                        "-G {topic} -q -b {address} -t {topic} -c {records} -X auto.offset.reset=earliest"
                    ),
                ],
            };
            let command = |class, line: &str| {
                let mut command = rdkafka.map_or_else(|| kafka.tool(class), Command::new);
                command.args(line.split(' '));
                command
            };
            let count = |ends: BTreeMap<i32, i64>| ends.values().sum::<i64>() as u64;
            let before = count(target.end_offsets().await?);
            readings.extend(time(contender, writer, command(writer, &lines[0]), records)?);
            let written = count(target.end_offsets().await?) - before;
            ensure!(written == records, "{writer} wrote {written} of {records} records");
            readings.extend(time(contender, reader, command(reader, &lines[1]), records)?);
            contender.delete(target).await?;
        }
        Ok(readings)
    };
    turns.take("tools", true, measure).await
}

fn time(contender: &Contender, title: &str, tool: Command, records: u64) -> Result<[Reading; 2]> {
    let (log, bytes) = (contender.scratch_file()?, (records * RECORD_BYTES) as f64);
    let (started, cpu) = (Instant::now(), usage::cpu(contender.pid()?)?);
    Process::complete(tool, log.path()).with_context(|| format!("{title} failed"))?;
    let (seconds, cpu) = (started.elapsed().as_secs_f64(), usage::cpu(contender.pid()?)? - cpu);
    let figures =
        [(RATE, bytes / 1e6 / seconds), (CPU, cpu.as_secs_f64() * (1u64 << 30) as f64 / bytes)];
    Ok(figures.map(|(metric, value)| Reading::new(metric, value).under(title)))
}
