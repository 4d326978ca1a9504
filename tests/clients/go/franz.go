package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"
)

var ctx = context.Background()

type franz struct {
	options  options
	common   []kgo.Opt
	producer *kgo.Client
	consumer *kgo.Client
}

func openFranz(o options) (client, error) {
	common, err := franzConnection(o)
	if err != nil {
		return nil, err
	}
	opts := []kgo.Opt{kgo.RecordPartitioner(kgo.ManualPartitioner())}
	if o.Codec != "" {
		opts = append(opts, kgo.ProducerBatchCompression(map[string]kgo.CompressionCodec{
			"none": kgo.NoCompression(), "gzip": kgo.GzipCompression(), "snappy": kgo.SnappyCompression(),
			"lz4": kgo.Lz4Compression(), "zstd": kgo.ZstdCompression(),
		}[o.Codec]))
	}
	if o.Acks != nil {
		acks := map[int16]kgo.Acks{0: kgo.NoAck(), 1: kgo.LeaderAck(), -1: kgo.AllISRAcks()}
		opts = append(opts, kgo.RequiredAcks(acks[*o.Acks]))
	}
	if o.Idempotent != nil && !*o.Idempotent || o.Acks != nil && *o.Acks != -1 {
		opts = append(opts, kgo.DisableIdempotentWrite())
	}
	if o.LingerMs != nil {
		opts = append(opts, kgo.ProducerLinger(millis(*o.LingerMs)))
	}
	if o.TransactionalID != "" {
		opts = append(opts, kgo.TransactionalID(o.TransactionalID))
	}
	if o.TransactionTimeoutMs != 0 {
		opts = append(opts, kgo.TransactionTimeout(millis(o.TransactionTimeoutMs)))
	}
	producer, err := kgo.NewClient(append(opts, common...)...)
	if err != nil {
		return nil, err
	}
	if o.TransactionalID != "" {
		_, _, err = producer.ProducerID(ctx)
	}
	return &franz{options: o, common: common, producer: producer}, err
}

func franzConnection(o options) ([]kgo.Opt, error) {
	opts := []kgo.Opt{kgo.SeedBrokers(o.brokers()...), kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelWarn, nil))}
	if o.ClientID != "" {
		opts = append(opts, kgo.ClientID(o.ClientID))
	}
	if o.TLS != nil {
		ca, err := os.ReadFile(o.TLS.CA)
		if err != nil {
			return nil, err
		}
		config := &tls.Config{RootCAs: x509.NewCertPool()}
		config.RootCAs.AppendCertsFromPEM(ca)
		if o.TLS.Identity != nil {
			identity, err := tls.LoadX509KeyPair(o.TLS.Identity[0], o.TLS.Identity[1])
			if err != nil {
				return nil, err
			}
			config.Certificates = []tls.Certificate{identity}
		}
		opts = append(opts, kgo.DialTLSConfig(config))
	}
	if s := o.SASL; s != nil {
		opts = append(opts, kgo.SASL(map[string]sasl.Mechanism{
			"PLAIN":         plain.Auth{User: s.Username, Pass: s.Password}.AsMechanism(),
			"SCRAM-SHA-256": scram.Auth{User: s.Username, Pass: s.Password}.AsSha256Mechanism(),
			"SCRAM-SHA-512": scram.Auth{User: s.Username, Pass: s.Password}.AsSha512Mechanism(),
			"OAUTHBEARER":   oauth.Auth{Token: unsecuredToken(s.Username)}.AsMechanism(),
		}[s.Mechanism]))
	}
	return opts, nil
}

func unsecuredToken(subject string) string {
	encode, now := base64.RawURLEncoding.EncodeToString, time.Now().Unix()
	claims := fmt.Appendf(nil, `{"sub":%q,"iat":%d,"exp":%d}`, subject, now, now+3600)
	return encode([]byte(`{"alg":"none"}`)) + "." + encode(claims) + "."
}

func (f *franz) send(r record, done report) {
	out := &kgo.Record{
		Topic: r.Topic, Partition: r.Partition, Key: bytesOf(r.Key), Value: bytesOf(r.Value),
		Timestamp: time.UnixMilli(r.Timestamp),
	}
	for _, header := range r.Headers {
		out.Headers = append(out.Headers, kgo.RecordHeader{Key: header[0], Value: []byte(header[1])})
	}
	// franz-go's own delivery timeout counts from the record's timestamp, which a test may set.
	limit, release := ctx, func() {}
	if f.options.TimeoutMs != 0 {
		limit, release = context.WithTimeout(ctx, millis(f.options.TimeoutMs))
	}
	f.producer.Produce(limit, out, func(r *kgo.Record, err error) {
		done(r.Partition, r.Offset, err)
		release()
	})
}

func (f *franz) flush() {
	_ = f.producer.Flush(ctx) // It fails only if its context ends.
}

func (f *franz) close() {
	f.producer.Close()
	if f.consumer != nil {
		f.consumer.Close()
	}
}

func (f *franz) run(c command, reply map[string]any) (err error) {
	switch c.Op {
	case "begin":
		return f.producer.BeginTransaction()
	case "commit":
		f.flush()
		return f.producer.EndTransaction(ctx, kgo.TryCommit)
	case "abort":
		return errors.Join(f.producer.AbortBufferedRecords(ctx), f.producer.EndTransaction(ctx, kgo.TryAbort))
	case "offsets":
		return f.sendOffsets(c)
	case "consume":
		reply["keys"], err = f.consume(c)
		return err
	}
	return fmt.Errorf("this client cannot %s", c.Op)
}

// sendOffsets makes the requests itself, since franz-go sends them only for a group that it has joined.
func (f *franz) sendOffsets(c command) error {
	id, epoch, err := f.producer.ProducerID(ctx)
	if err != nil {
		return err
	}
	add := kmsg.NewAddOffsetsToTxnRequest()
	add.TransactionalID, add.ProducerID, add.ProducerEpoch, add.Group = f.options.TransactionalID, id, epoch, c.Group
	for err = kerr.ConcurrentTransactions; err == kerr.ConcurrentTransactions; time.Sleep(20 * time.Millisecond) {
		var added *kmsg.AddOffsetsToTxnResponse
		if added, err = add.RequestWith(ctx, f.producer); err == nil {
			err = kerr.ErrorForCode(added.ErrorCode)
		}
	}
	if err != nil {
		return err
	}
	position := kmsg.NewTxnOffsetCommitRequestTopicPartition()
	position.Offset = c.Offset
	commit := kmsg.NewTxnOffsetCommitRequest()
	commit.TransactionalID, commit.ProducerID, commit.ProducerEpoch, commit.Group = add.TransactionalID, id, epoch, c.Group
	commit.Topics = []kmsg.TxnOffsetCommitRequestTopic{
		{Topic: c.Topic, Partitions: []kmsg.TxnOffsetCommitRequestTopicPartition{position}},
	}
	committed, err := commit.RequestWith(ctx, f.producer)
	if err != nil {
		return err
	}
	return kerr.ErrorForCode(committed.Topics[0].Partitions[0].ErrorCode)
}

func (f *franz) consume(c command) (keys []string, err error) {
	if f.consumer == nil {
		opts := []kgo.Opt{kgo.ConsumerGroup(c.Group), kgo.ConsumeTopics(c.Topic), kgo.FetchIsolationLevel(kgo.ReadCommitted())}
		if f.consumer, err = kgo.NewClient(append(opts, f.common...)...); err != nil {
			return nil, err
		}
	}
	for len(keys) < c.Count {
		fetches := f.consumer.PollFetches(ctx)
		// The client joins its group again by itself.
		var rejoining *kgo.ErrGroupSession
		if err := fetches.Err(); err != nil && !errors.As(err, &rejoining) {
			return nil, err
		}
		fetches.EachRecord(func(r *kgo.Record) { keys = append(keys, string(r.Key)) })
	}
	// A commit fails while the group's coordinator moves and the client joins again.
	for range 600 {
		if err = f.consumer.CommitUncommittedOffsets(ctx); err == nil {
			break
		}
		time.Sleep(100 * time.Millisecond)
	}
	return keys, err
}

func millis(count int) time.Duration {
	return time.Duration(count) * time.Millisecond
}
