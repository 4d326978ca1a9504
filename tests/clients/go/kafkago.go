package main

import (
	"log"
	"time"

	"github.com/segmentio/kafka-go"
)

type kafkaGo struct{ writer *kafka.Writer }

func openKafkaGo(o options) (client, error) {
	writer := &kafka.Writer{
		Addr:        kafka.TCP(o.brokers()...),
		Async:       true,
		Transport:   &kafka.Transport{ClientID: o.ClientID},
		ErrorLogger: kafka.LoggerFunc(log.Printf),
		Balancer:    kafka.BalancerFunc(func(message kafka.Message, _ ...int) int { return message.Partition }),
		Completion: func(messages []kafka.Message, err error) {
			for _, message := range messages {
				message.WriterData.(report)(int32(message.Partition), message.Offset, err)
			}
		},
	}
	if o.Codec != "" {
		if err := writer.Compression.UnmarshalText([]byte(o.Codec)); err != nil {
			return nil, err
		}
	}
	if o.Acks != nil {
		writer.RequiredAcks = kafka.RequiredAcks(*o.Acks)
	}
	if o.LingerMs != nil {
		writer.BatchTimeout = millis(*o.LingerMs)
	}
	return kafkaGo{writer}, nil
}

func (k kafkaGo) send(r record, done report) {
	message := kafka.Message{
		Topic: r.Topic, Partition: int(r.Partition), Time: time.UnixMilli(r.Timestamp), Offset: -1, WriterData: done,
		Key: bytesOf(r.Key), Value: bytesOf(r.Value),
	}
	for _, header := range r.Headers {
		message.Headers = append(message.Headers, kafka.Header{Key: header[0], Value: []byte(header[1])})
	}
	if err := k.writer.WriteMessages(ctx, message); err != nil {
		done(0, 0, err)
	}
}

func (kafkaGo) flush() {}

func (k kafkaGo) close() {
	if err := k.writer.Close(); err != nil {
		log.Print(err)
	}
}
