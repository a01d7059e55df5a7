package main

import (
	"context"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

const patience = 10 * time.Second

// step is one step of a transaction. transaction_rig.py describes them.
type step struct {
	Name, ID, Group string
	Topics          []string
	TimeoutMs       time.Duration `json:"timeout_ms"`
	SessionMs       time.Duration `json:"session_ms"`
	HeartbeatMs     time.Duration `json:"heartbeat_ms"`
	Most            int
	Wait            bool
	Writes          []struct {
		Topic, Value string
		Partition    int32
	}
}

type transactor struct {
	reader  *kgo.Client
	session *kgo.GroupTransactSession
}

func (t *transactor) take(bootstrap string, given step) (any, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	brief, cancelBrief := context.WithTimeout(ctx, 10*time.Millisecond)
	defer cancelBrief()
	switch given.Name {
	case "open":
		return nil, t.open(ctx, bootstrap, given)
	case "begin":
		return nil, t.session.Begin()
	case "send":
		return t.send(ctx, given)
	case "read":
		return places(t.reader.PollRecords(brief, given.Most).Records()), nil
	case "poll":
		return places(t.session.PollRecords(brief, given.Most).Records()), nil
	case "send_offsets":
		// The session sends them as it commits.
		return nil, nil
	case "commit", "abort":
		return t.session.End(ctx, given.Name == "commit")
	}
	return nil, fmt.Errorf("unknown step %q", given.Name)
}

func (t *transactor) open(ctx context.Context, bootstrap string, given step) (err error) {
	with := func(own ...kgo.Opt) []kgo.Opt {
		return append(own, kgo.SeedBrokers(bootstrap), kgo.ClientID(given.ID),
			kgo.FetchIsolationLevel(kgo.ReadCommitted()), kgo.FetchMaxWait(100*time.Millisecond),
			kgo.MetadataMinAge(100*time.Millisecond),
			kgo.RetryBackoffFn(func(int) time.Duration { return 100 * time.Millisecond }))
	}
	if t.reader != nil {
		t.session.Close()
	} else if t.reader, err = kgo.NewClient(with(kgo.ConsumeTopics(given.Topics...))...); err != nil {
		return err
	}
	t.session, err = kgo.NewGroupTransactSession(with(
		kgo.TransactionalID(given.ID), kgo.TransactionTimeout(given.TimeoutMs*time.Millisecond),
		kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerLinger(0),
		kgo.ConsumerGroup(given.Group), kgo.ConsumeTopics(given.Topics[0]),
		kgo.Balancers(kgo.RangeBalancer()), kgo.RebalanceTimeout(patience),
		kgo.SessionTimeout(given.SessionMs*time.Millisecond),
		kgo.HeartbeatInterval(given.HeartbeatMs*time.Millisecond))...)
	if err == nil {
		_, _, err = t.session.Client().ProducerID(ctx)
	}
	return err
}

func (t *transactor) send(ctx context.Context, given step) ([][]any, error) {
	var records []*kgo.Record
	for _, write := range given.Writes {
		records = append(records, &kgo.Record{Topic: write.Topic, Partition: write.Partition, Value: []byte(write.Value)})
	}
	if given.Wait {
		err := t.session.ProduceSync(ctx, records...).FirstErr()
		return places(records), err
	}
	for _, record := range records {
		t.session.Produce(context.Background(), record, nil)
	}
	return places(nil), nil
}

func places(records []*kgo.Record) [][]any {
	rows := [][]any{}
	for _, record := range records {
		rows = append(rows, []any{label(record.Topic, record.Partition), record.Offset, string(record.Value)})
	}
	return rows
}
