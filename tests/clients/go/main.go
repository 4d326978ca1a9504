// Command driver drives franz-go, sarama and kafka-go with the commands of ../README.md.
package main

import (
	"encoding/json"
	"fmt"
	"io"
	"log"
	"os"
	"strings"
	"sync"
)

type options struct {
	Client               string
	Bootstrap            string
	Codec                string
	Idempotent           *bool
	Acks                 *int16
	LingerMs             *int   `json:"linger_ms"`
	TimeoutMs            int    `json:"timeout_ms"`
	ClientID             string `json:"client_id"`
	TransactionalID      string `json:"transactional_id"`
	TransactionTimeoutMs int    `json:"transaction_timeout_ms"`
	TLS                  *struct {
		CA       string
		Identity []string
	}
	SASL *struct{ Mechanism, Username, Password string }
}

type command struct {
	options
	Op      string
	Records []record
	Topic   string
	Group   string
	Count   int
	Offset  int64
}

type record struct {
	Topic      string
	Partition  int32
	Key, Value *string
	Timestamp  int64
	Headers    [][2]string
}

// A report is called once, with a record's fate.
type report func(partition int32, offset int64, err error)

type client interface {
	send(record, report)
	// flush hurries the queued records along. It need not wait for them.
	flush()
	close()
}

type driver struct {
	client  client
	results []*any
	unknown sync.WaitGroup
}

func main() {
	var d driver
	commands, replies := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for {
		var c command
		if err := commands.Decode(&c); err == io.EOF {
			return
		} else if err != nil {
			log.Fatal(err)
		}
		reply := map[string]any{}
		if err := d.run(c, reply); err != nil {
			reply["error"] = err.Error()
		}
		if err := replies.Encode(reply); err != nil {
			log.Fatal(err)
		}
	}
}

func (d *driver) run(c command, reply map[string]any) error {
	switch c.Op {
	case "open":
		if d.client != nil {
			d.client.close()
		}
		open := map[string]func(options) (client, error){"FranzGo": openFranz, "Sarama": openSarama, "KafkaGo": openKafkaGo}
		var err error
		d.client, err = open[c.Client](c.options)
		return err
	case "send":
		for _, r := range c.Records {
			d.send(r)
		}
		return nil
	case "flush":
		d.client.flush()
		d.unknown.Wait()
		reply["results"], d.results = append([]*any{}, d.results...), nil
		return nil
	}
	if f, ok := d.client.(*franz); ok {
		return f.run(c, reply)
	}
	return fmt.Errorf("this client cannot %s", c.Op)
}

func (d *driver) send(r record) {
	result := new(any)
	d.results = append(d.results, result)
	d.unknown.Add(1)
	d.client.send(r, func(partition int32, offset int64, err error) {
		if err != nil {
			*result = err.Error()
		} else {
			*result = [2]int64{int64(partition), offset}
		}
		d.unknown.Done()
	})
}

func (o options) brokers() []string {
	return strings.Split(o.Bootstrap, ",")
}

func bytesOf(text *string) []byte {
	if text == nil {
		return nil
	}
	return []byte(*text)
}
