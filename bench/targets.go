package main

import (
	"math"
	"strings"
)

// A verdict holds a measured ratio against its bound.
type verdict struct {
	Target   string  `json:"target"`
	Measured float64 `json:"measured"`
	AtLeast  float64 `json:"at_least,omitempty"`
	AtMost   float64 `json:"at_most,omitempty"`
	Met      bool    `json:"met"`
	// Width is set on what the width and growth scenarios show.
	Width bool `json:"width,omitempty"`
}

func (v verdict) bound() string {
	if v.AtMost > 0 {
		return "at most " + short(v.AtMost)
	}
	return "at least " + short(v.AtLeast)
}

// At ten times the size, time may grow by this factor, and memory by this many MiB: Go's smallest heap.
const aboutTenfold, aboutFlat = 12, 4

// median is NaN for a cell that was not measured, and so is all that is computed from it.
func (r *report) median(scenario, client, metric string) float64 {
	if f, ok := r.Results[scenario][client][metric]; ok {
		return f.Median
	}
	return math.NaN()
}

// highest returns the one of clients that was measured with the highest figure, or "".
func (r *report) highest(scenario, metric string, clients []string) (best string) {
	for _, client := range clients {
		if v := r.median(scenario, client, metric); !math.IsNaN(v) && (best == "" || v > r.median(scenario, best, metric)) {
			best = client
		}
	}
	return best
}

// lead is Ferry's figure over the highest of the others' that were measured.
func (r *report) lead(scenario, metric string, others ...string) float64 {
	return r.median(scenario, scenarioNamed(scenario).clients[0], metric) / r.median(scenario, r.highest(scenario, metric, others), metric)
}

// growth returns how many times as long a feature takes at ten times the size, and its MiB at each size.
func (r *report) growth(feature string) (longer, from, to float64) {
	client := scenarioNamed(feature + "-x10").clients[0]
	at := func(size, metric string) float64 { return r.median(feature+size, client, metric) }
	return at("-x10", "seconds") / at("-x1", "seconds"), at("-x1", "MiB"), at("-x10", "MiB")
}

func (r *report) atLeast(bound float64, target string, measured float64) {
	r.add(verdict{Target: target, Measured: measured, AtLeast: bound, Met: measured >= bound})
}

func (r *report) atMost(bound float64, target string, measured float64) {
	r.add(verdict{Target: target, Measured: measured, AtMost: bound, Met: measured <= bound})
}

func (r *report) add(v verdict) {
	if !math.IsNaN(v.Measured) {
		r.Verdicts = append(r.Verdicts, v)
	}
}

// judge fills in the verdict of each target whose cells were measured.
func (r *report) judge() {
	r.Verdicts = nil
	r.judgeRabbit()

	const pubsub = "target/pubsub/"
	for i, load := range []string{"publish-1", "publish-64", "publish-1000"} {
		r.atLeast([]float64{1, 1.3, 2}[i], "Pub/Sub "+load+": over the best peer", r.lead(pubsub+load, "publish/s", pubsubPeers...))
		if i < 2 {
			r.atLeast(10, "Pub/Sub "+load+": over Google's defaults", r.lead(pubsub+load, "publish/s", "google"))
		}
	}
	r.atLeast(1.5, "Pub/Sub drain, pull mode: over Go CDK", r.lead(pubsub+"drain-pull", "drain/s", "gocdk", "gocdk-tuned"))
	r.atLeast(0.95, "Pub/Sub drain, stream mode: over Google's defaults", r.lead(pubsub+"drain-stream", "drain/s", "google"))
	r.atMost(2.0/3, "Pub/Sub drain, stream mode: CPU over Google's defaults", r.lead(pubsub+"drain-stream", "drain µs", "google"))

	r.atLeast(6, "Memory: over the best peer", r.lead("target/memory/flow", "flow/s", memoryPeers...))
	r.atMost(6, "Memory: allocations for each message", r.median("target/memory/flow", "ferry", "flow allocs"))
	for _, broker := range []string{onRabbit, inMemory} {
		r.atMost(3, "Telemetry with no provider: % of CPU, "+brokerNames[broker], r.median("target/"+broker+"/telemetry", "ferry", "telemetry %"))
	}

	targets := len(r.Verdicts)
	r.judgeWidth()
	for i := range r.Verdicts[targets:] {
		r.Verdicts[targets+i].Width = true
	}
}

func (r *report) judgeWidth() {
	for _, s := range scenarios() {
		name := strings.SplitN(s.name, "/", 2)[1]
		if s.load.Far {
			r.atLeast(1, name+": over the best peer", r.lead(s.name, s.load.Work+"/s", allPeers...))
		}
		if feature, large := strings.CutSuffix(s.name, "-x10"); large {
			longer, from, to := r.growth(feature)
			r.atMost(aboutTenfold, name+": time over a tenth's", longer)
			if s.load.Broker != inMemory { // whose heap is its backlog
				r.atMost(aboutFlat, name+": MiB more than at a tenth", to-from)
			}
		}
		if s.load.Stagger > 0 {
			r.atLeast(40, name+": the smaller share, in %", r.median(s.name, "ferry", "least share %"))
		}
	}
}

func (r *report) judgeRabbit() {
	const rabbit = "target/rabbit/"
	for _, load := range []string{"publish-64", "publish-1000", "publish-batch"} {
		r.atLeast(1.5, "RabbitMQ "+load+": over the best peer", r.lead(rabbit+load, "publish/s", rabbitPeers...))
		r.atLeast(1, "RabbitMQ "+load+": over amqp091-go", r.lead(rabbit+load, "publish/s", "amqp091"))
		r.atLeast(10, "RabbitMQ "+load+": over Watermill's defaults", r.lead(rabbit+load, "publish/s", "watermill"))
	}
	r.atLeast(2, "RabbitMQ drain: over the best peer", r.lead(rabbit+"drain", "drain/s", rabbitPeers...))
	r.atLeast(1.25, "RabbitMQ drain: over amqp091-go", r.lead(rabbit+"drain", "drain/s", "amqp091"))

	cpu := func(client string) float64 {
		return r.median(rabbit+"publish-64", client, "publish µs") + r.median(rabbit+"drain", client, "drain µs")
	}
	r.atMost(0.5, "RabbitMQ CPU, publish-64 plus drain: over the best peer", cpu("ferry")/min(cpu("watermill-tuned"), cpu("gocdk"), cpu("gocdk-tuned")))

	r.atLeast(0.9, "RabbitMQ publish-1: over amqp091-go", r.lead(rabbit+"publish-1", "publish/s", "amqp091"))
	r.atMost(1.1, "RabbitMQ idle p50: over amqp091-go", r.lead(rabbit+"latency", "p50 ms", "amqp091"))
	r.atMost(1.1, "RabbitMQ idle p99: over amqp091-go", r.lead(rabbit+"latency", "p99 ms", "amqp091"))

	r.atMost(2, "RabbitMQ, 1% fail: healthy p99 over that with no failures",
		r.median(rabbit+"paced-failing", "ferry", "p99 ms")/r.median(rabbit+"paced", "ferry", "p99 ms"))
	r.atLeast(10, "RabbitMQ, 1% fail: drain over the best peer, which waits in a worker", r.lead(rabbit+"drain-failing", "drain/s", rabbitPeers...))
}
