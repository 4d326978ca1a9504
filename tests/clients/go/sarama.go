package main

import (
	"log"
	"os"
	"time"

	"github.com/IBM/sarama"
)

type saramaClient struct{ producer sarama.AsyncProducer }

func openSarama(o options) (client, error) {
	sarama.Logger = log.New(os.Stderr, "", log.Lmicroseconds)
	config := sarama.NewConfig()
	config.Producer.Return.Successes = true
	config.Producer.Partitioner = sarama.NewManualPartitioner
	if o.Codec != "" {
		if err := config.Producer.Compression.UnmarshalText([]byte(o.Codec)); err != nil {
			return nil, err
		}
	}
	if o.Idempotent != nil && *o.Idempotent {
		config.Producer.Idempotent, config.Producer.RequiredAcks, config.Net.MaxOpenRequests = true, sarama.WaitForAll, 1
	}
	if o.Acks != nil {
		config.Producer.RequiredAcks = sarama.RequiredAcks(*o.Acks)
	}
	if o.LingerMs != nil {
		config.Producer.Flush.Frequency = millis(*o.LingerMs)
	}
	if o.ClientID != "" {
		config.ClientID = o.ClientID
	}
	producer, err := sarama.NewAsyncProducer(o.brokers(), config)
	if err != nil {
		return nil, err
	}
	go func() {
		for message := range producer.Successes() {
			message.Metadata.(report)(message.Partition, message.Offset, nil)
		}
	}()
	go func() {
		for failure := range producer.Errors() {
			failure.Msg.Metadata.(report)(0, 0, failure.Err)
		}
	}()
	return saramaClient{producer}, nil
}

func (s saramaClient) send(r record, done report) {
	message := &sarama.ProducerMessage{
		Topic: r.Topic, Partition: r.Partition, Timestamp: time.UnixMilli(r.Timestamp), Offset: -1, Metadata: done,
		Key: sarama.ByteEncoder(bytesOf(r.Key)), Value: sarama.ByteEncoder(bytesOf(r.Value)),
	}
	for _, header := range r.Headers {
		message.Headers = append(message.Headers, sarama.RecordHeader{Key: []byte(header[0]), Value: []byte(header[1])})
	}
	s.producer.Input() <- message
}

func (saramaClient) flush() {}

func (s saramaClient) close() {
	s.producer.AsyncClose()
}
