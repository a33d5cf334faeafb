package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"runtime"
	"strconv"
	"time"

	"github.com/ferry/ferry/gcppubsub/push"
	"github.com/ferry/ferry/messaging"
)

// A feature is a way to get Count messages through Ferry. Only Ferry runs these:
// what counts is how time and memory grow with Count.
type feature struct {
	// wait is the part of the time that does not depend on Count.
	wait      time.Duration
	configure func(*messaging.Topic, *messaging.Subscription)
	shape     func(*messaging.Message)
	// prepare, if set, runs after the messages are published and before the clock starts.
	prepare func(context.Context, *exercise) error
	// run, by default Subscribe, adds each message to the tally and goes on until ctx ends.
	run func(context.Context, *exercise) error
}

type exercise struct {
	*trial
	bus      *messaging.Bus
	tally    *tally
	began    time.Time
	endpoint net.Listener // for push
}

// featureWait is the delay and the backoff of the features that have one.
const featureWait = 200 * time.Millisecond

type booking struct {
	Number int     `json:"number"`
	Guest  string  `json:"guest"`
	Price  float64 `json:"price"`
}

var features = map[string]feature{
	"ordered": {
		configure: func(_ *messaging.Topic, s *messaging.Subscription) { s.Ordered = true },
		shape:     func(m *messaging.Message) { m.OrderingKey = strconv.Itoa(number(m.Body) / 10 % 100) },
	},
	"delayed": {wait: 5 * featureWait, shape: func(m *messaging.Message) { m.Delay = 5 * featureWait }},
	"priority": {
		configure: func(_ *messaging.Topic, s *messaging.Subscription) { s.Priority = true },
		shape:     func(m *messaging.Message) { m.HighPriority = number(m.Body)%10 == 0 },
	},
	"retries": {
		wait:      featureWait,
		configure: func(_ *messaging.Topic, s *messaging.Subscription) { s.Retry.Initial = featureWait },
		run: func(ctx context.Context, e *exercise) error {
			return e.bus.Subscribe(ctx, e.subscription(), func(ctx context.Context, d *messaging.Delivery) error {
				if d.Attempt == 1 {
					return errPlanned
				}
				return e.handle(ctx, d)
			})
		},
	},
	"batch": {run: func(ctx context.Context, e *exercise) error {
		return e.bus.SubscribeBatch(ctx, e.subscription(), messaging.BatchOptions{}, func(_ context.Context, batch []*messaging.Delivery) error {
			for _, d := range batch {
				e.tally.add(number(d.Body))
			}
			return nil
		})
	}},
	"pull": {run: func(ctx context.Context, e *exercise) error {
		for {
			pulled, err := e.bus.Pull(ctx, e.subscription(), 500)
			for _, m := range pulled {
				err = errors.Join(err, m.Settle(ctx, e.handle(ctx, &m.Delivery)))
			}
			if err != nil {
				return err
			}
		}
	}},
	"push": {run: func(ctx context.Context, e *exercise) error {
		h, err := push.Handler(e.bus, e.subscription(), e.handle, push.Options{InsecureSkipTokenVerification: true})
		if err != nil {
			return err
		}
		server := &http.Server{Handler: h, ReadHeaderTimeout: stall}
		context.AfterFunc(ctx, func() { note(server.Close()) })
		return server.Serve(e.endpoint)
	}},
	"replay": {
		configure: func(t *messaging.Topic, _ *messaging.Subscription) { t.Retain = time.Hour },
		prepare:   func(ctx context.Context, e *exercise) error { return e.bus.Admin().Purge(ctx, e.subscription()) },
		run: func(ctx context.Context, e *exercise) error {
			if err := e.bus.Admin().Seek(ctx, e.subscription(), e.began); err != nil {
				return err
			}
			return subscribe(ctx, e)
		},
	},
	"redrive": {
		prepare: func(ctx context.Context, e *exercise) error {
			killed := newTally(e.Count)
			ctx, stop := background(ctx, func(ctx context.Context) error {
				return e.bus.Subscribe(ctx, e.subscription(), func(_ context.Context, d *messaging.Delivery) error {
					killed.add(number(d.Body))
					return messaging.Permanent(errPlanned)
				})
			})
			defer stop()
			return killed.wait(ctx, patience)
		},
		run: func(ctx context.Context, e *exercise) error {
			if _, err := e.bus.Redrive(ctx, e.subscription(), messaging.RedriveOptions{}); err != nil {
				return err
			}
			return subscribe(ctx, e)
		},
	},
	"typed": {
		shape: func(m *messaging.Message) {
			m.Body, _ = messaging.JSON[booking]().Encode(booking{number(m.Body), "Ada Lovelace", 180.5}) // a struct of plain fields cannot fail
		},
		run: func(ctx context.Context, e *exercise) error {
			return e.bus.Subscribe(ctx, e.subscription(), messaging.TypedHandler(messaging.JSON[booking](),
				func(_ context.Context, b booking, _ *messaging.Delivery) error {
					e.tally.add(b.Number)
					return nil
				}))
		},
	},
}

func (e *exercise) handle(_ context.Context, d *messaging.Delivery) error {
	e.tally.add(number(d.Body))
	return nil
}

func subscribe(ctx context.Context, e *exercise) error {
	return e.bus.Subscribe(ctx, e.subscription(), e.handle)
}

// feature times publishing and handling together or, if the feature prepares, only what follows that.
func (t *trial) feature(ctx context.Context) (err error) {
	f, cfg := features[t.Feature], t.config()
	e := &exercise{trial: t, tally: newTally(t.Count), began: time.Now()}
	topic, sub := cfg.Topics[t.Topic], cfg.Subscriptions[t.subscription()]
	if f.configure != nil {
		f.configure(&topic, &sub)
	}
	if t.Feature == "push" {
		if e.endpoint, err = net.Listen("tcp", "127.0.0.1:0"); err != nil {
			return err
		}
		sub.GCPPubSub.Push.Endpoint = "http://" + e.endpoint.Addr().String()
	}
	cfg.Topics[t.Topic], cfg.Subscriptions[t.subscription()] = topic, sub
	if e.bus, err = t.openBus(ctx, cfg); err != nil {
		return err
	}
	defer t.closeBus(e.bus)
	if f.run == nil {
		f.run = subscribe
	}
	s := newSource(t.ferryClient(e.bus, f.shape), 4, 250, t.Body)
	if f.prepare != nil {
		if _, _, err := s.send(ctx, t.Count, patience); err != nil {
			return err
		}
		if err := f.prepare(ctx, e); err != nil {
			return err
		}
	}
	defer e.tally.record(t.sample)
	return t.phase("flow", func() (int, time.Duration, error) {
		peak, began := watchMemory(), time.Now()
		ctx, stop := background(ctx, func(ctx context.Context) error { return f.run(ctx, e) })
		defer stop()
		_, _, err := s.send(ctx, t.Count-s.sent, patience)
		if err == nil {
			err = e.tally.wait(ctx, patience)
		}
		took := time.Since(began)
		t.sample["seconds"], t.sample["MiB"] = (took - f.wait).Seconds(), peak()
		return t.Count, took, err
	})
}

// subscriptions measures a topic with many subscriptions, of which one takes the messages.
func (t *trial) subscriptions(ctx context.Context) error {
	cfg, handlers := t.config(), map[string]messaging.Handler{}
	for i := range t.Subscriptions {
		name, key := fmt.Sprint(t.subscription(), i), fmt.Sprintf("region%d.*", i)
		if i == 0 {
			name, key = t.subscription(), "booking.*"
		}
		cfg.Subscriptions[name] = messaging.Subscription{Topic: t.Topic, Keys: []string{key}}
		handlers[name] = func(context.Context, *messaging.Delivery) error { return nil }
	}
	runtime.GC()
	base := held()
	var bus *messaging.Bus
	for _, metric := range []string{"create s", "open s"} {
		if bus != nil {
			note(bus.Close(ctx))
		}
		began := time.Now()
		var err error
		if bus, err = t.openBus(ctx, cfg); err != nil {
			return err
		}
		t.sample[metric] = time.Since(began).Seconds()
	}
	t.client = t.ferryClient(bus, nil)
	defer t.client.close()

	idle, stop := background(ctx, func(ctx context.Context) error { return bus.Run(ctx, handlers) })
	defer stop()
	for name := range handlers {
		if err := bus.Ready(idle, name); err != nil {
			return errors.Join(err, context.Cause(idle))
		}
	}
	sleep(idle, t.Time/2)
	runtime.GC()
	from := spent()
	sleep(idle, t.Time)
	t.sample["idle CPU %"], t.sample["MiB"] = 100*float64(spent().process-from.process)/float64(t.Time), held()-base
	stop()
	return t.publish(ctx)
}
