package main

import (
	"fmt"
	"maps"
	"slices"
	"time"
)

// A load is what every client of a scenario has to do. A zero field has the default.
type load struct {
	Broker string
	// Work names a method of trial; see trial.run.
	Work string
	// A phase ends after Count messages or Time (1 s), whichever comes first.
	Count int
	Time  time.Duration

	Body, Headers     int // 256 bytes, and one header
	Publishers, Batch int // goroutines (1), and messages in each call (1)
	// Workers is the number of handler calls at once. By default each client has its own.
	Workers int
	// Handler is the time that a handler takes.
	Handler time.Duration
	// Pause is the time between the messages whose latency is measured.
	Pause time.Duration
	// Failing makes one message in a hundred fail once.
	Failing bool

	Classic, TLS bool
	// Far puts the broker behind the delay proxy.
	Far bool
	// Attribute profiles the run, to find telemetry's share of it.
	Attribute bool

	Processes     int
	Stagger       time.Duration
	Subscriptions int
	Feature       string
}

// none is a Headers of zero.
const none = -1

// A scenario is a row of cells.
type scenario struct {
	name    string
	load    load
	clients []string // Ferry first
	rounds  int      // the samples to take
}

// stamped is the ceiling with the fields that Ferry adds to a message, which tells their cost from Ferry's own.
const stamped = "ceiling-stamped"

var subscriptionCounts = []int{1, 100, 1000}

// The clients to compare. The peers are the libraries that one might use in place of Ferry.
var (
	rabbitPeers = []string{"watermill", "watermill-tuned", "gocdk", "gocdk-tuned"}
	pubsubPeers = []string{"google", "google-tuned", "gocdk", "gocdk-tuned"}
	memoryPeers = []string{"watermill", "watermill-tuned", "gocdk"}

	onlyFerry   = []string{"ferry"}
	rabbitAll   = slices.Concat(onlyFerry, rabbitPeers, []string{"amqp091", "ceiling", stamped})
	rabbitTuned = []string{"ferry", "watermill-tuned", "gocdk-tuned", "amqp091"}
	pubsubAll   = slices.Concat(onlyFerry, pubsubPeers, []string{"ceiling", stamped})
	pubsubTuned = []string{"ferry", "google-tuned", "gocdk", "gocdk-tuned"}
	memoryAll   = slices.Concat(onlyFerry, memoryPeers, []string{"ceiling"})
	pubsubPull  = []string{"ferry-pull", "gocdk", "gocdk-tuned"}
)

// A table gathers scenarios, named set/broker/name.
type table struct {
	set, broker string
	rounds      int
	rows        []scenario
}

func (t *table) add(name string, clients []string, l load) {
	l.Broker = t.broker
	t.rows = append(t.rows, scenario{t.set + "/" + t.broker + "/" + name, l, clients, t.rounds})
}

func scenarios() []scenario {
	var t table
	t.addTargets()
	t.addWidth()
	t.addGrowth()
	return t.rows
}

// scenarioNamed returns the zero scenario for a name that none has.
func scenarioNamed(name string) scenario {
	for _, s := range scenarios() {
		if s.name == name {
			return s
		}
	}
	return scenario{}
}

// addTargets lists what the targets are judged on.
func (t *table) addTargets() {
	t.set, t.broker, t.rounds = "target", onRabbit, 5
	t.add("publish-1", rabbitAll, load{Work: "publish", Count: 5000})
	t.add("publish-64", rabbitAll, load{Work: "publish", Publishers: 64, Count: 50_000})
	t.add("publish-1000", rabbitAll, load{Work: "publish", Publishers: 1000, Count: 50_000})
	t.add("publish-batch", rabbitAll, load{Work: "publish", Publishers: 8, Batch: 100, Count: 50_000})
	t.add("drain", rabbitAll, load{Work: "drain", Count: 60_000, Time: 1500 * time.Millisecond})
	t.add("latency", rabbitTuned, load{Work: "latency", Pause: 3 * time.Millisecond, Time: 2500 * time.Millisecond})
	t.add("latency-1ms", []string{"ferry", "amqp091"}, load{Work: "latency", Pause: time.Millisecond, Time: 1500 * time.Millisecond})
	t.add("drain-failing", rabbitTuned[:3], load{Work: "drain", Count: 30_000, Time: 2 * time.Second, Workers: 16, Failing: true})
	t.add("paced", onlyFerry, load{Work: "paced", Count: 5000, Time: 2500 * time.Millisecond, Workers: 16})
	t.add("paced-failing", rabbitTuned[:3], load{Work: "paced", Count: 5000, Time: 2500 * time.Millisecond, Workers: 16, Failing: true})
	t.add("telemetry", []string{"ferry", "ferry-otel"}, load{Work: "flow", Publishers: 64, Count: 200_000, Time: 6 * time.Second, Attribute: true})

	t.broker = onPubSub
	t.add("publish-1", pubsubAll, load{Work: "publish", Count: 5000})
	t.add("publish-64", pubsubAll, load{Work: "publish", Publishers: 64, Count: 60_000})
	t.add("publish-1000", pubsubAll, load{Work: "publish", Publishers: 1000, Count: 100_000})
	t.add("drain-pull", append(slices.Clone(pubsubPull), "ceiling", stamped), load{Work: "drain", Count: 50_000, Time: 2 * time.Second})
	t.add("drain-stream", []string{"ferry", "google", "google-tuned"}, load{Work: "drain", Count: 4000, Time: 2 * time.Second})

	t.broker = inMemory
	t.add("flow", memoryAll, load{Work: "flow", Count: 1_000_000})
	t.add("telemetry", []string{"ferry", "ferry-otel"}, load{Work: "flow", Count: 5_000_000, Time: 2 * time.Second, Attribute: true})
}

// addWidth varies the messages, the network and the handlers.
func (t *table) addWidth() {
	t.set, t.rounds = "width", 3
	for _, t.broker = range []string{onRabbit, onPubSub} {
		publishers, drainers, cyclers := rabbitTuned, rabbitTuned, rabbitTuned
		if t.broker == onPubSub {
			publishers, drainers, cyclers = pubsubTuned, pubsubPull, []string{"ferry-pull", "google-tuned", "gocdk"}
		}
		cycle := func(name string, l load) {
			l.Work, l.Publishers = "cycle", min(64, l.Count/5)
			t.add(name, cyclers, l)
		}
		cycle("body-16B", load{Body: 16, Count: 15_000})
		cycle("body-4KiB", load{Body: 4 << 10, Count: 8000})
		cycle("body-256KiB", load{Body: 256 << 10, Count: 640})
		cycle("body-5MB", load{Body: 5_000_000, Count: 20})
		cycle("headers-0", load{Headers: none, Count: 15_000})
		cycle("headers-30", load{Headers: 30, Count: 8000})
		if t.broker == onRabbit {
			cycle("classic", load{Classic: true, Count: 15_000})
			cycle("tls", load{TLS: true, Count: 15_000})
		}
		t.add("far-publish-1", publishers, load{Work: "publish", Far: true, Count: 40})
		t.add("far-publish-64", publishers, load{Work: "publish", Far: true, Publishers: 64, Count: 2000})
		t.add("far-publish-1000", publishers, load{Work: "publish", Far: true, Publishers: 1000, Count: 30_000})
		t.add("far-drain", drainers, load{Work: "drain", Far: true, Count: 40_000, Time: 1500 * time.Millisecond})
		t.add("handler-1ms", drainers, load{Work: "drain", Workers: 16, Handler: time.Millisecond, Count: 10_000})
	}
}

// addGrowth runs Ferry alone at sizes far apart.
func (t *table) addGrowth() {
	t.set, t.rounds = "growth", 3
	for _, t.broker = range []string{onRabbit, onPubSub, inMemory} {
		clients, small := onlyFerry, map[string]int{onRabbit: 10_000, onPubSub: 5000, inMemory: 50_000}[t.broker]
		if t.broker == onPubSub {
			clients = pubsubPull[:1] // the emulator's streams are too slow to show anything
		}
		for _, name := range slices.Sorted(maps.Keys(features)) {
			count := small
			switch {
			case name == "push" && t.broker != onPubSub:
				continue
			case name == "push":
				count = 200
			case t.broker == onRabbit && (name == "delayed" || name == "retries"): // each hop of the wait is a write
				count = 5000
			}
			t.add(name+"-x1", clients, load{Work: "feature", Feature: name, Count: count})
			t.add(name+"-x10", clients, load{Work: "feature", Feature: name, Count: 10 * count})
		}
		if t.broker == inMemory {
			continue
		}
		t.add("replica-1s", onlyFerry, load{Work: "replicas", Processes: 2, Stagger: time.Second, Handler: time.Second, Count: 1000, Time: 3500 * time.Millisecond})
		for _, n := range []int{1, 2, 4} {
			t.add(fmt.Sprint("processes-", n), clients, load{Work: "replicas", Processes: n, Count: 60_000, Time: 5 * time.Second})
		}
	}
	t.rounds = 1
	for _, n := range subscriptionCounts { // last, as the brokers take a while to get over it
		for _, t.broker = range []string{onPubSub, onRabbit} {
			t.add(fmt.Sprint("subscriptions-", n), onlyFerry, load{Work: "subscriptions", Subscriptions: n, Publishers: 64, Count: 20_000})
		}
	}
}
