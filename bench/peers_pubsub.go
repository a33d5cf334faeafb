package main

import (
	"cmp"
	"context"
	"maps"
	"math"
	"runtime"
	"strings"
	"sync"
	"time"

	"cloud.google.com/go/pubsub/v2"
	pb "cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"github.com/ThreeDotsLabs/watermill"
	cdk "gocloud.dev/pubsub"
	cdkpubsub "gocloud.dev/pubsub/gcppubsub"
	"golang.org/x/sync/errgroup"
	"google.golang.org/api/option"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

const (
	project = "bench"
	// maxRequest is the most messages in a request or a reply.
	maxRequest = 1000
)

var pubsubStage = stage{
	peers: map[string]opener{
		"google": openGoogle, "google-tuned": openGoogle, "gocdk": openCDKPubSub, "gocdk-tuned": openCDKPubSub, "ceiling": openRawGRPC,
		stamped: openRawGRPC,
	},
	declare: declarePubSub,
	count:   countPubSub,
}

func (c *cell) topicPath() string { return "projects/" + project + "/topics/" + c.Topic }

func (c *cell) subscriptionPath() string {
	return "projects/" + project + "/subscriptions/" + c.subscription()
}

// attributes carry the key, as Ferry's do.
func (c *cell) attributes() map[string]string {
	attributes := c.headers()
	if c.Client == stamped { // what docs/wire-format.md gives for messageKey
		maps.Copy(attributes, map[string]string{
			"ferry-id": watermill.NewUUID(), "ferry-key": messageKey, "ferry-2": "created.", "ferry-a": "created.", "ferry-b": "booking.created.",
		})
		return attributes
	}
	attributes["key"] = messageKey
	return attributes
}

// dialEmulator makes the connection that every peer is given, so that none looks for credentials.
func (c *cell) dialEmulator() (*grpc.ClientConn, error) {
	opts := []grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy(),
		grpc.WithDisableServiceConfig(), grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
	}
	if c.tuned() || strings.HasPrefix(c.Client, "ceiling") { // as Ferry has them
		opts = append(opts, grpc.WithStaticStreamWindowSize(16<<20), grpc.WithStaticConnWindowSize(16<<20), grpc.WithWriteBufferSize(256<<10))
	}
	return grpc.NewClient(c.Address, opts...)
}

func declarePubSub(ctx context.Context, c *cell) (remove func(), err error) {
	conn, err := c.dialEmulator()
	if err != nil {
		return nil, err
	}
	topics, subs := pb.NewPublisherClient(conn), pb.NewSubscriberClient(conn)
	if _, err := topics.CreateTopic(ctx, &pb.Topic{Name: c.topicPath()}); err != nil {
		return nil, err
	}
	_, err = subs.CreateSubscription(ctx, &pb.Subscription{Name: c.subscriptionPath(), Topic: c.topicPath(), AckDeadlineSeconds: 60})
	return func() {
		_, err := subs.DeleteSubscription(ctx, &pb.DeleteSubscriptionRequest{Subscription: c.subscriptionPath()})
		note(err)
		_, err = topics.DeleteTopic(ctx, &pb.DeleteTopicRequest{Topic: c.topicPath()})
		note(err)
		note(conn.Close())
	}, err
}

// pull returns at once, since the emulator goes on feeding a waiting pull that was cancelled.
func (c *cell) pull(ctx context.Context, subs pb.SubscriberClient) ([]*pb.ReceivedMessage, error) {
	req := &pb.PullRequest{Subscription: c.subscriptionPath(), MaxMessages: maxRequest}
	req.ReturnImmediately = true //nolint:staticcheck // see above
	reply, err := subs.Pull(ctx, req)
	return reply.GetReceivedMessages(), err
}

// countPubSub pulls every message, as a subscription does not tell its depth.
func countPubSub(ctx context.Context, c *cell) (int, error) {
	conn, err := c.dialEmulator()
	if err != nil {
		return 0, err
	}
	defer func() { note(conn.Close()) }()
	var (
		mu   sync.Mutex
		seen = map[int]bool{}
	)
	subs := pb.NewSubscriberClient(conn)
	err = workers(ctx, 4, func(ctx context.Context, _ int) error {
		for {
			msgs, err := c.pull(ctx, subs)
			if len(msgs) == 0 {
				return err
			}
			req := &pb.AcknowledgeRequest{Subscription: c.subscriptionPath()}
			mu.Lock()
			for _, m := range msgs {
				seen[number(m.Message.Data)], req.AckIds = true, append(req.AckIds, m.AckId)
			}
			mu.Unlock()
			// The emulator's pulls slow down with each message that is not acked.
			if _, err := subs.Acknowledge(ctx, req); err != nil {
				return err
			}
		}
	})
	return len(seen), err
}

func openGoogle(ctx context.Context, c *cell) (*client, error) {
	conn, err := c.dialEmulator()
	if err != nil {
		return nil, err
	}
	g, err := pubsub.NewClient(ctx, project, option.WithGRPCConn(conn), option.WithEndpoint(c.Address), option.WithoutAuthentication())
	if err != nil {
		return nil, err
	}
	p, s, attributes := g.Publisher(c.Topic), g.Subscriber(c.subscription()), c.attributes()
	if c.tuned() { // a batch leaves as soon as half of the callers are in it
		p.PublishSettings.CountThreshold, p.PublishSettings.DelayThreshold = max(1, c.Publishers*c.Batch/2), time.Millisecond
		s.ReceiveSettings.NumGoroutines = 8 // the emulator paces each stream
	}
	return &client{
		publish: func(ctx context.Context, bodies [][]byte) error {
			results := make([]*pubsub.PublishResult, 0, 1)
			for _, body := range bodies {
				results = append(results, p.Publish(ctx, &pubsub.Message{Data: body, Attributes: attributes}))
			}
			for _, r := range results {
				if _, err := r.Get(ctx); err != nil {
					return err
				}
			}
			return nil
		},
		consume: func(ctx context.Context, handle handler) error {
			return s.Receive(ctx, func(ctx context.Context, m *pubsub.Message) {
				if handle.persist(ctx, m.Data) {
					m.Ack()
				} else {
					m.Nack()
				}
			})
		},
		close: func() { p.Stop(); note(conn.Close()) },
	}, nil
}

func openCDKPubSub(ctx context.Context, c *cell) (*client, error) {
	conn, err := c.dialEmulator()
	if err != nil {
		return nil, err
	}
	publisher, err := cdkpubsub.PublisherClient(ctx, conn)
	if err != nil {
		return nil, err
	}
	subscriber, err := cdkpubsub.SubscriberClient(ctx, conn)
	if err != nil {
		return nil, err
	}
	topics, subs, opts := make([]*cdk.Topic, 1), make([]*cdk.Subscription, 1), cdkpubsub.TopicOptions{}
	if c.tuned() {
		subs = make([]*cdk.Subscription, 2)
		if c.Far { // a topic has at most two requests in flight
			topics = make([]*cdk.Topic, 16)
		} else { // one request in flight makes larger batches
			opts.BatcherOptions.MaxHandlers = 1
		}
	}
	for i := range topics {
		topics[i] = cdkpubsub.OpenTopic(publisher, project, c.Topic, &opts)
	}
	return &client{
		publish: cdkPublish(topics, c.attributes(), nil),
		consume: func(ctx context.Context, handle handler) error {
			for i := range subs {
				subs[i] = cdkpubsub.OpenSubscription(subscriber, project, c.subscription(), nil)
			}
			return cdkConsume(ctx, subs, c.Workers, handle)
		},
		close: func() {
			for _, t := range topics {
				note(t.Shutdown(ctx))
			}
			note(conn.Close())
		},
	}, nil
}

// openRawGRPC batches behind one request in flight, which suits loopback only, and keeps no leases.
func openRawGRPC(ctx context.Context, c *cell) (*client, error) {
	conn, err := c.dialEmulator()
	if err != nil {
		return nil, err
	}
	type call struct {
		bodies [][]byte
		done   chan error
	}
	calls, attributes := make(chan call, maxRequest), c.attributes()
	send := func(batch []call) {
		req := &pb.PublishRequest{Topic: c.topicPath()}
		for _, call := range batch {
			for _, body := range call.bodies {
				req.Messages = append(req.Messages, &pb.PubsubMessage{Data: body, Attributes: attributes})
			}
		}
		_, err := pb.NewPublisherClient(conn).Publish(ctx, req)
		for _, call := range batch {
			call.done <- err
		}
	}
	go func() {
		for first := range calls {
			runtime.Gosched() // the callers that the last reply woke are about to publish again
			batch := []call{first}
			for len(calls) > 0 && (len(batch)+1)*len(first.bodies) <= maxRequest {
				batch = append(batch, <-calls)
			}
			send(batch)
		}
	}()
	return &client{
		publish: func(_ context.Context, bodies [][]byte) error {
			done := make(chan error, 1)
			calls <- call{bodies, done}
			return <-done
		},
		consume: func(ctx context.Context, handle handler) error {
			return c.pullRaw(ctx, pb.NewSubscriberClient(conn), handle)
		},
		close: func() { close(calls); note(conn.Close()) },
	}, nil
}

func (c *cell) pullRaw(ctx context.Context, subs pb.SubscriberClient, handle handler) error {
	var acks errgroup.Group
	err := workers(ctx, 2, func(ctx context.Context, _ int) error {
		for {
			msgs, err := c.pull(ctx, subs)
			if err != nil {
				return err
			}
			if len(msgs) == 0 {
				sleep(ctx, 5*time.Millisecond)
				continue
			}
			req := &pb.AcknowledgeRequest{Subscription: c.subscriptionPath()}
			for _, m := range msgs {
				if handle.persist(ctx, m.Message.Data) {
					req.AckIds = append(req.AckIds, m.AckId)
				}
			}
			acks.Go(func() error {
				_, err := subs.Acknowledge(context.WithoutCancel(ctx), req)
				return err
			})
		}
	})
	return cmp.Or(err, acks.Wait())
}
