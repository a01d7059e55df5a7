// Command franz does with franz-go what each line of JSON on stdin asks, and answers in one line.
// As `franz members` it hosts members of groups instead.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

type header struct {
	Name  string `json:"name"`
	Value []byte `json:"value"`
}

type row struct {
	Partition int32    `json:"partition"`
	Offset    int64    `json:"offset"`
	Timestamp int64    `json:"timestamp"`
	Key       []byte   `json:"key"`
	Value     []byte   `json:"value"`
	Headers   []header `json:"headers"`
}

type request struct {
	Action, Bootstrap, Topic, Group, Codec, Acks string
	Partitions                                   int32
	FetchBytes                                   int32 `json:"fetch_bytes"`
	Start, Time                                  int64
	Records                                      []row
	Step                                         step
	Security                                     security
}

var transactions transactor

// latest is the time that asks ListOffsets for the end of a partition.
const latest = -1

var codecs = map[string]kgo.CompressionCodec{
	"none":   kgo.NoCompression(),
	"gzip":   kgo.GzipCompression(),
	"snappy": kgo.SnappyCompression(),
	"lz4":    kgo.Lz4Compression(),
	"zstd":   kgo.ZstdCompression(),
}

var acks = map[string]kgo.Acks{"0": kgo.NoAck(), "1": kgo.LeaderAck(), "all": kgo.AllISRAcks()}

func main() {
	if len(os.Args) > 1 && os.Args[1] == "members" {
		hostMembers()
		return
	}
	requests, replies := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for {
		var asked request
		if err := requests.Decode(&asked); err == io.EOF {
			return
		} else if err != nil {
			log.Fatal(err)
		}
		result, err := perform(asked)
		reply := map[string]any{"result": result}
		if err != nil {
			reply = map[string]any{"error": err.Error()}
		}
		if err := replies.Encode(reply); err != nil {
			log.Fatal(err)
		}
	}
}

func perform(asked request) (any, error) {
	if asked.Action == "transact" {
		return transactions.take(asked.Bootstrap, asked.Step)
	}
	ctx, cancel := context.WithTimeout(context.Background(), 45*time.Second)
	defer cancel()
	options, err := asked.Security.options()
	if err != nil {
		return nil, err
	}
	options = append(options, kgo.SeedBrokers(asked.Bootstrap), kgo.RecordPartitioner(kgo.ManualPartitioner()))
	if asked.Action == "produce" {
		options = append(options, kgo.AllowAutoTopicCreation(), kgo.RequiredAcks(acks[asked.Acks]),
			kgo.ProducerBatchCompression(codecs[asked.Codec]))
		if asked.Acks != "all" {
			options = append(options, kgo.DisableIdempotentWrite())
		}
	}
	if asked.FetchBytes > 0 {
		options = append(options, kgo.FetchMaxPartitionBytes(asked.FetchBytes), kgo.FetchMaxWait(20*time.Millisecond))
	}
	client, err := kgo.NewClient(options...)
	if err != nil {
		return nil, err
	}
	defer client.Close()
	switch asked.Action {
	case "produce":
		return produce(ctx, client, asked)
	case "consume":
		return consume(ctx, client, asked)
	case "committed_offsets":
		return committedOffsets(ctx, client, asked.Group)
	case "offset_for_time":
		return listOffset(ctx, client, asked.Topic, 0, asked.Time)
	}
	return nil, fmt.Errorf("unknown action %q", asked.Action)
}

// produce returns the offsets that were acknowledged.
func produce(ctx context.Context, client *kgo.Client, asked request) ([]int64, error) {
	var records []*kgo.Record
	for _, given := range asked.Records {
		record := &kgo.Record{Topic: asked.Topic, Partition: given.Partition,
			Timestamp: time.UnixMilli(given.Timestamp), Key: given.Key, Value: given.Value}
		for _, one := range given.Headers {
			record.Headers = append(record.Headers, kgo.RecordHeader{Key: one.Name, Value: one.Value})
		}
		records = append(records, record)
	}
	err := client.ProduceSync(ctx, records...).FirstErr()
	var offsets []int64
	for _, record := range records {
		offsets = append(offsets, record.Offset)
	}
	return offsets, err
}

// consume reads each partition up to the record at its last offset, which must be there.
func consume(ctx context.Context, client *kgo.Client, asked request) ([]row, error) {
	unfinished := map[int32]int64{}
	starts := map[int32]kgo.Offset{}
	for partition := range asked.Partitions {
		end, err := listOffset(ctx, client, asked.Topic, partition, latest)
		if err != nil {
			return nil, err
		}
		if end > asked.Start {
			unfinished[partition] = end
		}
		starts[partition] = kgo.NewOffset().At(asked.Start)
	}
	client.AddConsumePartitions(map[string]map[int32]kgo.Offset{asked.Topic: starts})
	rows := []row{}
	for len(unfinished) > 0 {
		fetches := client.PollFetches(ctx)
		if err := fetches.Err(); err != nil {
			return nil, err
		}
		for _, record := range fetches.Records() {
			if record.Offset+1 == unfinished[record.Partition] {
				delete(unfinished, record.Partition)
			}
			headers := []header{}
			for _, one := range record.Headers {
				headers = append(headers, header{one.Key, one.Value})
			}
			rows = append(rows, row{record.Partition, record.Offset, record.Timestamp.UnixMilli(),
				record.Key, record.Value, headers})
		}
	}
	return rows, nil
}

func listOffset(ctx context.Context, client *kgo.Client, topic string, partition int32, at int64) (int64, error) {
	wanted := kmsg.NewListOffsetsRequestTopicPartition()
	wanted.Partition, wanted.Timestamp = partition, at
	query := kmsg.NewPtrListOffsetsRequest()
	query.Topics = []kmsg.ListOffsetsRequestTopic{
		{Topic: topic, Partitions: []kmsg.ListOffsetsRequestTopicPartition{wanted}},
	}
	response, err := query.RequestWith(ctx, client)
	if err != nil {
		return 0, err
	}
	found := response.Topics[0].Partitions[0]
	return found.Offset, kerr.ErrorForCode(found.ErrorCode)
}

func committedOffsets(ctx context.Context, client *kgo.Client, group string) (map[string]int64, error) {
	query := kmsg.NewPtrOffsetFetchRequest()
	query.Group = group
	response, err := query.RequestWith(ctx, client)
	if err != nil {
		return nil, err
	}
	offsets := map[string]int64{}
	for _, topic := range response.Topics {
		for _, partition := range topic.Partitions {
			offsets[label(topic.Topic, partition.Partition)] = partition.Offset
		}
	}
	return offsets, kerr.ErrorForCode(response.ErrorCode)
}
