package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

type order struct {
	Action, Name, Bootstrap, Topic string
	Settings                       struct {
		Group       string `json:"group.id"`
		Instance    string `json:"group.instance.id"`
		SessionMs   int64  `json:"session.timeout.ms"`
		HeartbeatMs int64  `json:"heartbeat.interval.ms"`
		MetadataMs  int64  `json:"metadata.max.age.ms"`
	}
}

type member struct {
	name string
	// Rebalance callbacks run beside the polling goroutine.
	lock sync.Mutex
	// The last record read of each partition that it owns.
	last map[string]*kgo.Record
	// Its member id at its latest assignment.
	id string
}

// hostMembers hosts members of groups. group_rig.py describes its orders and its events.
func hostMembers() {
	leave := map[string]context.CancelFunc{}
	for orders := json.NewDecoder(os.Stdin); orders.More(); {
		var given order
		if err := orders.Decode(&given); err != nil {
			log.Fatal(err)
		}
		if given.Action == "leave" {
			leave[given.Name]()
			continue
		}
		var staying context.Context
		staying, leave[given.Name] = context.WithCancel(context.Background())
		go (&member{name: given.Name, last: map[string]*kgo.Record{}}).run(staying, given)
	}
}

func (m *member) options(given order) []kgo.Opt {
	ms := func(count int64) time.Duration { return time.Duration(count) * time.Millisecond }
	settings := given.Settings
	options := []kgo.Opt{
		kgo.SeedBrokers(given.Bootstrap), kgo.ConsumerGroup(settings.Group), kgo.ConsumeTopics(given.Topic),
		kgo.SessionTimeout(ms(settings.SessionMs)), kgo.HeartbeatInterval(ms(settings.HeartbeatMs)),
		kgo.MetadataMinAge(ms(100)), kgo.MetadataMaxAge(ms(settings.MetadataMs)),
		kgo.DisableAutoCommit(), kgo.BlockRebalanceOnPoll(),
		kgo.OnPartitionsAssigned(m.change("assigned")),
		kgo.OnPartitionsRevoked(m.change("revoked")),
		kgo.OnPartitionsLost(m.change("lost")),
	}
	if settings.Instance != "" {
		options = append(options, kgo.InstanceID(settings.Instance))
	}
	if strings.HasPrefix(given.Topic, "^") {
		options = append(options, kgo.ConsumeRegex())
	}
	return options
}

func (m *member) run(staying context.Context, given order) {
	client, err := kgo.NewClient(m.options(given)...)
	if err != nil {
		m.say("failed", err.Error())
		return
	}
	for staying.Err() == nil {
		// Bounded, so that a refused commit is made again though no record follows.
		brief, cancel := context.WithTimeout(staying, 500*time.Millisecond)
		records := client.PollFetches(brief).Records()
		cancel()
		m.lock.Lock()
		for _, record := range records {
			m.say("read", string(record.Value))
			m.last[label(record.Topic, record.Partition)] = record
		}
		m.commit(client)
		m.lock.Unlock()
		client.AllowRebalance()
	}
	client.Close()
	m.say("left", m.name)
}

func (m *member) commit(client *kgo.Client) {
	if len(m.last) == 0 {
		return
	}
	offsets, positions := map[string]int64{}, map[string]map[int32]kgo.EpochOffset{}
	for partition, record := range m.last {
		offsets[partition] = record.Offset + 1
		if positions[record.Topic] == nil {
			positions[record.Topic] = map[int32]kgo.EpochOffset{}
		}
		positions[record.Topic][record.Partition] = kgo.EpochOffset{Epoch: record.LeaderEpoch, Offset: record.Offset + 1}
	}
	m.say("committing", offsets)
	client.CommitOffsetsSync(context.Background(), positions,
		func(_ *kgo.Client, request *kmsg.OffsetCommitRequest, response *kmsg.OffsetCommitResponse, err error) {
			if err == nil {
				for _, topic := range response.Topics {
					for _, partition := range topic.Partitions {
						err = errors.Join(err, kerr.ErrorForCode(partition.ErrorCode))
					}
				}
			}
			switch {
			case err != nil:
				m.say("refused", fmt.Sprintf("%.100s", err))
			case request.MemberID != m.id:
				// Refused a commit, franz-go joins as a new member and only then gives up its partitions.
				// A classic group's broker checks the member and the generation, not the partitions.
				m.say("warned", "committed under a new id before its assignment")
			default:
				m.say("committed", offsets)
			}
		})
}

func (m *member) change(kind string) func(context.Context, *kgo.Client, map[string][]int32) {
	return func(_ context.Context, client *kgo.Client, topics map[string][]int32) {
		m.lock.Lock()
		defer m.lock.Unlock()
		switch kind {
		case "revoked":
			m.commit(client)
		case "assigned":
			m.id, _ = client.GroupMetadata()
		}
		labels := []string{}
		for topic, partitions := range topics {
			for _, partition := range partitions {
				labels = append(labels, label(topic, partition))
				delete(m.last, label(topic, partition))
			}
		}
		m.say(kind, labels)
	}
}

func (m *member) say(kind string, detail any) {
	if err := json.NewEncoder(os.Stdout).Encode([]any{m.name, kind, detail}); err != nil {
		log.Fatal(err)
	}
}

func label(topic string, partition int32) string {
	return fmt.Sprintf("%s-%d", topic, partition)
}
