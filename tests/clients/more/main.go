// Command more does with sarama or kafka-go what each line of JSON on stdin asks, and answers in
// one line. test_more_clients.py describes the requests.
package main

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"log"
	"os"
	"time"
)

type header struct {
	Name  string `json:"name"`
	Value []byte `json:"value"`
}

type row struct {
	Partition int      `json:"partition"`
	Offset    int64    `json:"offset"`
	Timestamp int64    `json:"timestamp"`
	Key       []byte   `json:"key"`
	Value     []byte   `json:"value"`
	Headers   []header `json:"headers"`
}

type request struct {
	Action, Library, Bootstrap, Topic, Group, Codec string
	// Release is the Kafka that sarama is told to expect.
	Release, Verdict string
	FetchBytes       int `json:"fetch_bytes"`
	Last             map[int]int64
	Records          []row
	Security         struct{ CA, Mechanism, User, Password string }
}

var actions = map[string]func(context.Context, request) ([]row, error){
	"sarama produce":        saramaProduce,
	"sarama consume":        saramaConsume,
	"kafka-go produce":      writerProduce,
	"kafka-go consume":      readerConsume,
	"kafka-go-conn produce": connProduce,
	"kafka-go-conn consume": readerConsume,
}

// arrived notes a record, and tells whether every partition has now reached its last.
func (asked request) arrived(record row) bool {
	if asked.Last[record.Partition] == record.Offset {
		delete(asked.Last, record.Partition)
	}
	return len(asked.Last) == 0
}

func (asked request) tls() *tls.Config {
	if asked.Security.CA == "" {
		return nil
	}
	authority, err := os.ReadFile(asked.Security.CA)
	if err != nil {
		log.Fatal(err)
	}
	trusted := x509.NewCertPool()
	trusted.AppendCertsFromPEM(authority)
	return &tls.Config{RootCAs: trusted}
}

func answer(line []byte) map[string]any {
	var asked request
	if err := json.Unmarshal(line, &asked); err != nil {
		log.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	rows, err := actions[asked.Library+" "+asked.Action](ctx, asked)
	if err != nil {
		return map[string]any{"error": err.Error()}
	}
	return map[string]any{"result": rows}
}

func main() {
	lines := bufio.NewScanner(os.Stdin)
	lines.Buffer(nil, 64<<20)
	for lines.Scan() {
		if err := json.NewEncoder(os.Stdout).Encode(answer(lines.Bytes())); err != nil {
			log.Fatal(err)
		}
	}
}
