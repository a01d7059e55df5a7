package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/segmentio/kafka-go/sasl/scram"
)

func newDialer(asked request) (dialer *kafka.Dialer, err error) {
	dialer = &kafka.Dialer{Timeout: 10 * time.Second, TLS: asked.tls()}
	switch given := asked.Security; given.Mechanism {
	case "PLAIN":
		dialer.SASLMechanism = plain.Mechanism{Username: given.User, Password: given.Password}
	case "SCRAM-SHA-256":
		dialer.SASLMechanism, err = scram.Mechanism(scram.SHA256, given.User, given.Password)
	case "SCRAM-SHA-512":
		dialer.SASLMechanism, err = scram.Mechanism(scram.SHA512, given.User, given.Password)
	}
	return dialer, err
}

// byPartition hands the messages of each partition to write.
func byPartition(asked request, write func(*kafka.Dialer, kafka.Compression, int, []kafka.Message) error) error {
	var codec kafka.Compression
	dialer, err := newDialer(asked)
	if err = errors.Join(err, codec.UnmarshalText([]byte(asked.Codec))); err != nil {
		return err
	}
	all := map[int][]kafka.Message{}
	for _, given := range asked.Records {
		message := kafka.Message{Key: given.Key, Value: given.Value, Time: time.UnixMilli(given.Timestamp)}
		for _, one := range given.Headers {
			message.Headers = append(message.Headers, kafka.Header{Key: one.Name, Value: one.Value})
		}
		all[given.Partition] = append(all[given.Partition], message)
	}
	for partition, messages := range all {
		err = errors.Join(err, write(dialer, codec, partition, messages))
	}
	return err
}

// writerProduce uses the newer half of kafka-go, which negotiates versions.
func writerProduce(ctx context.Context, asked request) ([]row, error) {
	return nil, byPartition(asked, func(dialer *kafka.Dialer, codec kafka.Compression, partition int, messages []kafka.Message) error {
		transport := &kafka.Transport{TLS: dialer.TLS, SASL: dialer.SASLMechanism}
		defer transport.CloseIdleConnections()
		writer := &kafka.Writer{Addr: kafka.TCP(asked.Bootstrap), Topic: asked.Topic, Transport: transport,
			Compression: codec, RequiredAcks: kafka.RequireAll, BatchTimeout: 10 * time.Millisecond,
			Balancer: kafka.BalancerFunc(func(kafka.Message, ...int) int { return partition })}
		return errors.Join(writer.WriteMessages(ctx, messages...), writer.Close())
	})
}

// connProduce uses the older half, whose versions are mostly fixed. So does every Reader.
func connProduce(ctx context.Context, asked request) ([]row, error) {
	return nil, byPartition(asked, func(dialer *kafka.Dialer, codec kafka.Compression, partition int, messages []kafka.Message) error {
		conn, err := dialer.DialLeader(ctx, "tcp", asked.Bootstrap, asked.Topic, partition)
		if err != nil {
			return err
		}
		defer conn.Close()
		for len(messages) > 0 && err == nil {
			// Each call is one batch, which must stay within the broker's limit.
			count := min(len(messages), 100)
			_, err = conn.WriteCompressedMessages(codec.Codec(), messages[:count]...)
			messages = messages[count:]
		}
		return err
	})
}

func readerConsume(ctx context.Context, asked request) ([]row, error) {
	dialer, err := newDialer(asked)
	if err != nil {
		return nil, err
	}
	reader := kafka.NewReader(kafka.ReaderConfig{Brokers: []string{asked.Bootstrap}, Topic: asked.Topic,
		GroupID: asked.Group, Dialer: dialer, IsolationLevel: kafka.ReadCommitted,
		MinBytes: 1, MaxBytes: asked.FetchBytes, MaxWait: 500 * time.Millisecond})
	defer reader.Close()
	var rows []row
	var read []kafka.Message
	for {
		message, err := reader.FetchMessage(ctx)
		if err != nil {
			return nil, fmt.Errorf("%v not reached after %d records: %w", asked.Last, len(rows), err)
		}
		record := row{message.Partition, message.Offset, message.Time.UnixMilli(), message.Key, message.Value, []header{}}
		for _, one := range message.Headers {
			record.Headers = append(record.Headers, header{one.Key, one.Value})
		}
		rows, read = append(rows, record), append(read, message)
		if asked.arrived(record) {
			return rows, reader.CommitMessages(ctx, read...)
		}
	}
}
