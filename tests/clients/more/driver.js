// Does with kafkajs what each line of JSON on stdin asks, and answers in one line.
// test_more_clients.py describes the requests.
"use strict";

const { execFileSync } = require("node:child_process");
const { readFileSync } = require("node:fs");
const { createInterface } = require("node:readline");
const { CompressionCodecs, CompressionTypes, Kafka, Partitioners, logLevel } = require("kafkajs");

// kafkajs brings only gzip. The packages for lz4 and zstd need a compiler, and the programs do not.
const through = (program) => () => ({
  compress: async ({ buffer }) => execFileSync(program, ["-cq"], { input: buffer, maxBuffer: 1 << 26 }),
  decompress: async (input) => execFileSync(program, ["-dcq"], { input, maxBuffer: 1 << 26 }),
});
const { None, GZIP, Snappy, LZ4, ZSTD } = CompressionTypes;
const CODECS = { none: None, gzip: GZIP, snappy: Snappy, lz4: LZ4, zstd: ZSTD };
Object.assign(CompressionCodecs, {
  [Snappy]: require("kafkajs-snappy"),
  [LZ4]: through("lz4"),
  [ZSTD]: through("zstd"),
});

const decode = (text) => (text === null ? null : Buffer.from(text, "base64"));
const encode = (data) => (data === null ? null : data.toString("base64"));

function connect({ bootstrap, security: { ca, mechanism, user, password } }) {
  return new Kafka({
    brokers: [bootstrap],
    logLevel: logLevel.NOTHING,
    connectionTimeout: 10_000,
    ssl: ca ? { ca: readFileSync(ca) } : undefined,
    sasl: mechanism ? { mechanism: mechanism.toLowerCase(), username: user, password } : undefined,
  });
}

async function produce(asked) {
  const messages = asked.records.map(({ partition, timestamp, key, value, headers }) => ({
    partition,
    timestamp,
    key: decode(key),
    value: decode(value),
    headers: Object.fromEntries(headers.map((one) => [one.name, decode(one.value)])),
  }));
  const producer = connect(asked).producer({
    createPartitioner: Partitioners.DefaultPartitioner,
    ...(asked.verdict && { transactionalId: asked.topic, idempotent: true, maxInFlightRequests: 1 }),
  });
  try {
    await producer.connect();
    const sender = asked.verdict ? await producer.transaction() : producer;
    await sender.send({ topic: asked.topic, compression: CODECS[asked.codec], messages });
    if (asked.verdict) await sender[asked.verdict]();
    return null;
  } finally {
    await producer.disconnect();
  }
}

async function consume(asked) {
  const limits = { maxBytesPerPartition: asked.fetch_bytes, maxWaitTimeInMs: 100 };
  const consumer = connect(asked).consumer({ groupId: asked.group, ...limits });
  const [rows, unfinished] = [[], new Map(Object.entries(asked.last))];
  let timer;
  try {
    await consumer.connect();
    await consumer.subscribe({ topics: [asked.topic], fromBeginning: true });
    await new Promise((resolve, reject) => {
      const giveUp = () => reject(new Error(`${[...unfinished]} not reached after ${rows.length} records`));
      timer = setTimeout(giveUp, 30_000);
      consumer.on(consumer.events.CRASH, ({ payload }) => reject(payload.error));
      const eachMessage = async ({ partition, message }) => {
        const [offset, timestamp] = [Number(message.offset), Number(message.timestamp)];
        const headers = Object.entries(message.headers).map(([name, data]) => ({ name, value: encode(data) }));
        rows.push({ partition, offset, timestamp, key: encode(message.key), value: encode(message.value), headers });
        if (unfinished.get(`${partition}`) === offset) unfinished.delete(`${partition}`);
        if (unfinished.size === 0) resolve();
      };
      consumer.run({ eachMessage }).catch(reject);
    });
    return rows;
  } finally {
    clearTimeout(timer);
    await consumer.disconnect();
  }
}

async function main() {
  for await (const line of createInterface({ input: process.stdin })) {
    const asked = JSON.parse(line);
    const reply = await { produce, consume }[asked.action](asked).then(
      (result) => ({ result }),
      (error) => ({ error: String(error) }),
    );
    console.log(JSON.stringify(reply));
  }
}

main();
