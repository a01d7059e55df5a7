package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/IBM/sarama"
	"github.com/xdg-go/scram"
)

// conversation is the SCRAM client, which sarama leaves to its user.
type conversation struct {
	*scram.ClientConversation
	hash scram.HashGeneratorFcn
}

func (c *conversation) Begin(user, password, actingAs string) error {
	client, err := c.hash.NewClient(user, password, actingAs)
	if err == nil {
		c.ClientConversation = client.NewConversation()
	}
	return err
}

func saramaConfig(asked request) (config *sarama.Config, err error) {
	config = sarama.NewConfig()
	config.Net.TLS.Config = asked.tls()
	config.Net.TLS.Enable = config.Net.TLS.Config != nil
	login, given := &config.Net.SASL, asked.Security
	login.Enable, login.Mechanism = given.Mechanism != "", sarama.SASLMechanism(given.Mechanism)
	login.User, login.Password = given.User, given.Password
	login.SCRAMClientGeneratorFunc = func() sarama.SCRAMClient {
		if given.Mechanism == "SCRAM-SHA-256" {
			return &conversation{hash: scram.SHA256}
		}
		return &conversation{hash: scram.SHA512}
	}
	if asked.Release != "" {
		config.Version, err = sarama.ParseKafkaVersion(asked.Release)
	}
	return config, err
}

func saramaProduce(_ context.Context, asked request) ([]row, error) {
	config, err := saramaConfig(asked)
	if err = errors.Join(err, config.Producer.Compression.UnmarshalText([]byte(asked.Codec))); err != nil {
		return nil, err
	}
	config.Producer.Return.Successes, config.Producer.RequiredAcks = true, sarama.WaitForAll
	config.Producer.Partitioner = sarama.NewManualPartitioner
	// With more in flight, sarama does not keep the order.
	config.Net.MaxOpenRequests = 1
	if asked.Verdict != "" {
		config.Producer.Idempotent, config.Producer.Transaction.ID = true, asked.Topic
	}
	producer, err := sarama.NewSyncProducer([]string{asked.Bootstrap}, config)
	if err != nil {
		return nil, err
	}
	defer producer.Close()
	var messages []*sarama.ProducerMessage
	for _, given := range asked.Records {
		message := &sarama.ProducerMessage{Topic: asked.Topic, Partition: int32(given.Partition),
			Key: sarama.ByteEncoder(given.Key), Value: sarama.ByteEncoder(given.Value),
			Timestamp: time.UnixMilli(given.Timestamp)}
		for _, one := range given.Headers {
			message.Headers = append(message.Headers, sarama.RecordHeader{Key: []byte(one.Name), Value: one.Value})
		}
		messages = append(messages, message)
	}
	if asked.Verdict == "" {
		return nil, producer.SendMessages(messages)
	}
	end := map[string]func() error{"commit": producer.CommitTxn, "abort": producer.AbortTxn}[asked.Verdict]
	return nil, errors.Join(producer.BeginTxn(), producer.SendMessages(messages), end())
}

// member gathers records from a goroutine for each partition.
type member struct {
	sync.Mutex
	asked  request
	rows   []row
	finish func()
}

func (*member) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (*member) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (m *member) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for message := range claim.Messages() {
		record := row{int(message.Partition), message.Offset, message.Timestamp.UnixMilli(),
			message.Key, message.Value, []header{}}
		for _, one := range message.Headers {
			record.Headers = append(record.Headers, header{string(one.Key), one.Value})
		}
		session.MarkMessage(message, "")
		m.Lock()
		m.rows = append(m.rows, record)
		if m.asked.arrived(record) {
			m.finish()
		}
		m.Unlock()
	}
	return nil
}

func saramaConsume(ctx context.Context, asked request) ([]row, error) {
	config, err := saramaConfig(asked)
	if err != nil {
		return nil, err
	}
	config.Consumer.Offsets.Initial, config.Consumer.IsolationLevel = sarama.OffsetOldest, sarama.ReadCommitted
	config.Consumer.MaxWaitTime, config.Consumer.Fetch.Default = 100*time.Millisecond, int32(asked.FetchBytes)
	// Without it, sarama 1.40 commits with OffsetCommit 1, which Kafka 4 has dropped.
	config.Consumer.Offsets.Retention = 24 * time.Hour
	group, err := sarama.NewConsumerGroup([]string{asked.Bootstrap}, asked.Group, config)
	if err != nil {
		return nil, err
	}
	ctx, finish := context.WithCancel(ctx)
	defer finish()
	reader := &member{asked: asked, finish: finish}
	for err == nil && ctx.Err() == nil {
		err = group.Consume(ctx, []string{asked.Topic}, reader)
	}
	if len(asked.Last) > 0 {
		err = fmt.Errorf("%v not reached after %d records: %v", asked.Last, len(reader.rows), err)
	}
	return reader.rows, errors.Join(err, group.Close())
}
