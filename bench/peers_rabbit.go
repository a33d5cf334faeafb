package main

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"os"
	"runtime"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	cdk "gocloud.dev/pubsub"
	"gocloud.dev/pubsub/rabbitpubsub"
	"golang.org/x/sync/errgroup"

	"github.com/ferry/ferry/messaging/driver"
)

// Every client publishes persistent, mandatory messages to a topic exchange,
// waits for their confirms, and acks after the handler.
var rabbitStage = stage{
	peers: map[string]opener{
		"watermill": openWatermill, "watermill-tuned": openWatermill, "gocdk": openCDKRabbit, "gocdk-tuned": openCDKRabbit,
		"amqp091": openPlainAMQP, "ceiling": openCeilingAMQP, stamped: openCeilingAMQP,
	},
	declare: declareRabbit,
	count:   countRabbit,
}

// prefetch is a window of n messages, held to 64 MiB.
func (c *cell) prefetch(n int) int { return min(n, 64<<20/c.Body) }

func (c *cell) queueArgs() amqp.Table {
	if c.Classic {
		return amqp.Table{amqp.QueueTypeArg: amqp.QueueTypeClassic}
	}
	return amqp.Table{amqp.QueueTypeArg: amqp.QueueTypeQuorum}
}

// tlsConfig is nil without TLS.
func (c *cell) tlsConfig() (*tls.Config, error) {
	if c.CA == "" {
		return nil, nil
	}
	pem, err := os.ReadFile(c.CA)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(pem)
	return &tls.Config{RootCAs: roots}, err
}

func (c *cell) dial() (*amqp.Connection, error) {
	secure, err := c.tlsConfig()
	if err != nil {
		return nil, err
	}
	return amqp.DialTLS(c.Address, secure) // plain for amqp://
}

func onChannel(dial func() (*amqp.Connection, error), f func(*amqp.Channel) error) error {
	conn, err := dial()
	if err != nil {
		return err
	}
	defer func() { note(conn.Close()) }()
	ch, err := conn.Channel()
	if err != nil {
		return err
	}
	return f(ch)
}

func declareRabbit(_ context.Context, c *cell) (remove func(), err error) {
	remove = func() {
		note(onChannel(c.dial, func(ch *amqp.Channel) error {
			_, err := ch.QueueDelete(c.subscription(), false, false, false)
			return errors.Join(err, ch.ExchangeDelete(c.Topic, false, false))
		}))
	}
	return remove, onChannel(c.dial, func(ch *amqp.Channel) error {
		_, err := ch.QueueDeclare(c.subscription(), true, false, false, false, c.queueArgs())
		return errors.Join(err,
			ch.ExchangeDeclare(c.Topic, amqp.ExchangeTopic, true, false, false, false, nil),
			ch.QueueBind(c.subscription(), "#", c.Topic, false, nil))
	})
}

func countRabbit(_ context.Context, c *cell) (n int, err error) {
	err = onChannel(c.dial, func(ch *amqp.Channel) error {
		q, err := ch.QueueDeclarePassive(c.subscription(), true, false, false, false, nil)
		n = q.Messages
		return err
	})
	return n, err
}

func openWatermill(_ context.Context, c *cell) (_ *client, err error) {
	cfg := wamqp.NewDurablePubSubConfig(c.Address, wamqp.GenerateQueueNameConstant(c.subscription()))
	if cfg.Connection.TLSConfig, err = c.tlsConfig(); err != nil {
		return nil, err
	}
	cfg.Exchange.Type, cfg.Queue.Arguments = amqp.ExchangeTopic, c.queueArgs()
	cfg.QueueBind.GenerateRoutingKey = func(string) string { return "#" }
	cfg.Publish.GenerateRoutingKey = func(string) string { return messageKey }
	cfg.Publish.ConfirmDelivery, cfg.Publish.Mandatory = true, true
	subscribers := cmp.Or(c.Workers, 1) // each handles one message at a time
	if c.tuned() {
		cfg.Publish.ChannelPoolSize = c.Publishers * c.Batch // a channel carries one message at a time
		cfg.Consume.Qos.PrefetchCount = c.prefetch(4000 / subscribers)
	}
	conn, err := wamqp.NewConnection(cfg.Connection, watermill.NopLogger{})
	if err != nil {
		return nil, err
	}
	publishers := make([]message.Publisher, 1)
	if size := 32; c.Far && cfg.Publish.ChannelPoolSize > size { // a pool opens its channels in turn, at two round trips each
		publishers, cfg.Publish.ChannelPoolSize = make([]message.Publisher, cfg.Publish.ChannelPoolSize/size+2), size
	}
	var opening errgroup.Group
	for i := range publishers {
		opening.Go(func() (err error) {
			publishers[i], err = wamqp.NewPublisherWithConnection(cfg, watermill.NopLogger{}, conn)
			return err
		})
	}
	if err := opening.Wait(); err != nil {
		return nil, err
	}
	return &client{
		publish: watermillPublish(c, publishers...),
		consume: func(ctx context.Context, handle handler) error {
			s, err := wamqp.NewSubscriber(cfg, watermill.NopLogger{})
			if err != nil {
				return err
			}
			context.AfterFunc(ctx, func() { note(s.Close()) })
			return workers(ctx, subscribers, func(ctx context.Context, _ int) error {
				msgs, err := s.Subscribe(ctx, c.Topic)
				if err == nil {
					watermillWork(ctx, msgs, handle)
				}
				return err
			})
		},
		close: func() { note(conn.Close()) },
	}, nil
}

func openCDKRabbit(_ context.Context, c *cell) (*client, error) {
	conn, err := c.dial()
	if err != nil {
		return nil, err
	}
	const keyName = "key"
	topics, subs, opts := make([]*cdk.Topic, 1), make([]*cdk.Subscription, 1), rabbitpubsub.SubscriptionOptions{}
	if c.tuned() { // a topic has one batch in flight, and a subscription one in hand
		topics, subs = make([]*cdk.Topic, min(c.Publishers, 8)), make([]*cdk.Subscription, 8)
		opts.PrefetchCount = new(c.prefetch(1000))
	}
	for i := range topics {
		topics[i] = rabbitpubsub.OpenTopic(conn, c.Topic, &rabbitpubsub.TopicOptions{KeyName: keyName})
	}
	metadata := c.headers()
	metadata[keyName] = messageKey
	return &client{
		publish: cdkPublish(topics, metadata, func(as func(any) bool) error {
			var p *amqp.Publishing
			if !as(&p) {
				return errors.New("the message cannot be made persistent")
			}
			p.DeliveryMode = amqp.Persistent
			return nil
		}),
		consume: func(ctx context.Context, handle handler) error {
			conn, err := c.dial()
			if err != nil {
				return err
			}
			defer func() { note(conn.Close()) }()
			for i := range subs {
				subs[i] = rabbitpubsub.OpenSubscription(conn, c.subscription(), &opts)
			}
			return cdkConsume(ctx, subs, c.Workers, handle)
		},
		close: func() {
			for _, t := range topics {
				note(t.Shutdown(context.Background()))
			}
			note(conn.Close())
		},
	}, nil
}

func openPlainAMQP(_ context.Context, c *cell) (*client, error) {
	return openAMQP(c, c.dial, c.prefetch(1000), func(ctx context.Context, deliveries <-chan amqp.Delivery, handle handler) error {
		return workers(ctx, cmp.Or(c.Workers, 1), func(ctx context.Context, _ int) error {
			for d := range deliveries {
				if !handle.persist(ctx, d.Body) || ctx.Err() != nil {
					break
				}
				if err := d.Ack(false); err != nil {
					return err
				}
			}
			return nil
		})
	})
}

// openCeilingAMQP is the plain client with merged socket writes, one worker and multiple acks.
func openCeilingAMQP(_ context.Context, c *cell) (*client, error) {
	const prefetch = 4096
	return openAMQP(c, c.dialMerging, prefetch, func(ctx context.Context, deliveries <-chan amqp.Delivery, handle handler) error {
		for d := range deliveries {
			if !handle.persist(ctx, d.Body) {
				break
			}
			if d.DeliveryTag%(prefetch/4) == 0 { // the last few are never acked, which flatters it
				if err := d.Ack(true); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

func openAMQP(c *cell, dial func() (*amqp.Connection, error), prefetch int, work func(context.Context, <-chan amqp.Delivery, handler) error) (*client, error) {
	conn, err := dial()
	if err != nil {
		return nil, err
	}
	ch, err := conn.Channel()
	if err != nil {
		return nil, err
	}
	headers := amqp.Table{}
	for name, value := range c.headers() {
		headers[name] = value
	}
	if isWatermill(c.Client) { // this is filling its queue
		headers[wamqp.DefaultMessageUUIDHeaderKey] = watermill.NewUUID()
	}
	form := amqp.Publishing{Headers: headers, DeliveryMode: amqp.Persistent}
	if c.Client == stamped { // once for all messages, which flatters it
		form.MessageId, form.Timestamp = watermill.NewUUID(), time.Now()
		headers[driver.HeaderPublishedAt] = form.Timestamp.UTC().Format(time.RFC3339Nano)
	}
	return &client{
		publish: func(ctx context.Context, bodies [][]byte) error {
			confirms := make([]*amqp.DeferredConfirmation, 0, 1)
			for _, body := range bodies {
				p := form
				p.Body = body
				confirm, err := ch.PublishWithDeferredConfirmWithContext(ctx, c.Topic, messageKey, true, false, p)
				if err != nil {
					return err
				}
				confirms = append(confirms, confirm)
			}
			for _, confirm := range confirms {
				if !confirm.Wait() {
					return errors.New("the broker did not confirm a message")
				}
			}
			return nil
		},
		consume: func(ctx context.Context, handle handler) error {
			return onChannel(dial, func(ch *amqp.Channel) error {
				if err := ch.Qos(prefetch, 0, false); err != nil {
					return err
				}
				deliveries, err := ch.ConsumeWithContext(ctx, c.subscription(), "", false, false, false, false, nil)
				if err != nil {
					return err
				}
				return work(ctx, deliveries, handle)
			})
		},
		close: func() { note(conn.Close()) },
	}, ch.Confirm(false)
}

func (c *cell) dialMerging() (*amqp.Connection, error) {
	return amqp.DialConfig(c.Address, amqp.Config{Dial: func(network, addr string) (net.Conn, error) {
		conn, err := net.Dial(network, addr)
		if err != nil {
			return nil, err
		}
		m := &mergingConn{Conn: conn, in: bufio.NewReaderSize(conn, 64<<10), wake: make(chan struct{}, 1)}
		go m.send() // it lasts as long as the cell's process
		return m, nil
	}})
}

// A mergingConn writes all that has gathered in one system call.
type mergingConn struct {
	net.Conn
	in     *bufio.Reader
	wake   chan struct{}
	mu     sync.Mutex
	queued []byte
}

func (m *mergingConn) Read(p []byte) (int, error) { return m.in.Read(p) }

// SetReadDeadline does nothing, since the client calls it for every frame.
func (*mergingConn) SetReadDeadline(time.Time) error { return nil }

func (m *mergingConn) Write(p []byte) (int, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.queued) == 0 {
		m.wake <- struct{}{}
	}
	m.queued = append(m.queued, p...)
	return len(p), nil
}

func (m *mergingConn) send() {
	var batch []byte
	for range m.wake {
		runtime.Gosched()
		m.mu.Lock()
		batch, m.queued = m.queued, batch[:0]
		m.mu.Unlock()
		if _, err := m.Conn.Write(batch); err != nil {
			note(m.Close())
		}
	}
}
