package main

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"net/url"
	"slices"
	"time"

	"github.com/ferry/ferry/internal/faultproxy"
	"github.com/ferry/ferry/internal/testbroker/pubsubfake"
	"github.com/ferry/ferry/internal/testbroker/rabbitnode"
)

// The brokers, as the names of scenarios have them.
const (
	onRabbit = "rabbit"
	onPubSub = "pubsub"
	inMemory = "memory"
)

// roundTrip is what the delay proxy adds.
const roundTrip = 20 * time.Millisecond

// An endpoint is where a cell finds its broker.
type endpoint struct {
	// Address is an AMQP URL, or the emulator's host:port.
	Address string
	// CA is the file of the certificate that an amqps:// URL trusts.
	CA string
}

// brokers starts each broker when a scenario first needs it.
type brokers struct {
	node     *rabbitnode.Node
	emulator string
	stops    []func()
}

func (b *brokers) close() {
	for _, stop := range slices.Backward(b.stops) {
		stop()
	}
}

func (b *brokers) endpoint(ctx context.Context, l load) (at endpoint, err error) {
	switch l.Broker {
	case onRabbit:
		if *amqpURL == "" || l.TLS {
			if err := b.startRabbit(ctx); err != nil {
				return at, err
			}
			if l.TLS {
				return endpoint{b.node.TLSURL(), b.node.TLSFiles().CA}, nil
			}
			at.Address = b.node.URL()
		}
		u, err := url.Parse(cmp.Or(*amqpURL, at.Address))
		if err != nil {
			return at, err
		}
		u.Host, err = b.route(u.Host, l.Far)
		return endpoint{Address: u.String()}, err
	case onPubSub:
		if err := b.startEmulator(ctx); err != nil {
			return at, err
		}
		at.Address, err = b.route(b.emulator, l.Far)
	}
	return at, err
}

// route returns addr or, if far is set, a delay proxy to it.
func (b *brokers) route(addr string, far bool) (string, error) {
	if !far {
		return addr, nil
	}
	proxy, err := faultproxy.Start(addr)
	if err != nil {
		return "", err
	}
	proxy.Delay(roundTrip / 2)
	b.stops = append(b.stops, proxy.Close)
	return proxy.Addr(), nil
}

func (b *brokers) startRabbit(ctx context.Context) (err error) {
	if b.node != nil {
		return nil
	}
	log.Print("Starting RabbitMQ")
	if b.node, err = rabbitnode.Start(rabbitnode.Options{TLS: true}); err != nil {
		return err
	}
	b.stops = append(b.stops, b.node.Close)
	return warm(ctx, onRabbit, b.node.URL(), "ferry")
}

func (b *brokers) startEmulator(ctx context.Context) error {
	if b.emulator = cmp.Or(b.emulator, *emulator); b.emulator != "" {
		return nil
	}
	log.Print("Starting the Pub/Sub emulator")
	// Java's own choice, as the emulator ships. The collector that tests use stops for a fifth of a second in most samples.
	s, err := pubsubfake.StartEmulatorWith("-XX:-UseSerialGC -XX:+UseG1GC")
	if err != nil {
		return err
	}
	b.stops = append(b.stops, s.Close)
	b.emulator = s.DirectAddr() // the test guard in front would be the bottleneck
	// Java compiles the emulator as it runs, and the first client would pay.
	return warm(ctx, onPubSub, b.emulator, "gocdk", "ferry-pull", "gocdk", "ferry-pull", "gocdk")
}

func warm(ctx context.Context, broker, address string, clients ...string) error {
	for _, client := range clients {
		for _, publishers := range []int{1, 64} {
			l := load{Broker: broker, Work: "cycle", Publishers: publishers, Count: 30_000, Time: 1500 * time.Millisecond}
			if _, err := newCell(l, client, endpoint{Address: address}, min(*scale, 1)).runIn(ctx, ""); err != nil {
				return fmt.Errorf("warming up %s: %w", broker, err)
			}
		}
	}
	return nil
}
