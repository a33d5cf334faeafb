package main

import (
	"fmt"
	"slices"
	"strings"
)

// tables fill in the tables of the README and docs/performance.md, by the name in their marks.
var tables = map[string]func(*report, *grid){
	"headline": (*report).headlineTable, "targets": (*report).targetsTable,
	"rabbit": (*report).rabbitTable, "latency": (*report).latencyTable, "pubsub": (*report).pubsubTable,
	"memory": (*report).memoryTable, "telemetry": (*report).telemetryTable, "width": (*report).widthTable,
	"growth": (*report).growthTable, "subscriptions": (*report).subscriptionsTable, "processes": (*report).processesTable,
}

var (
	allPeers    = slices.Concat(rabbitPeers, pubsubPeers)
	brokerNames = map[string]string{onRabbit: "RabbitMQ", onPubSub: "Pub/Sub", inMemory: "Memory"}
)

func (r *report) headlineTable(g *grid) {
	g.row("[Speed](docs/performance.md), with Ferry's defaults against the fastest tuned peer", "Messages a second", "Client CPU for each")
	for _, w := range [][3]string{
		{"RabbitMQ, publish from 64 goroutines", "rabbit/publish-64", "publish"},
		{"RabbitMQ, drain a backlog", "rabbit/drain", "drain"},
		{"RabbitMQ, drain while 1% of messages fail", "rabbit/drain-failing", "drain"},
		{"Pub/Sub emulator, publish from 64 goroutines", "pubsub/publish-64", "publish"},
		{"Pub/Sub emulator, drain in stream mode", "pubsub/drain-stream", "drain"},
		{"Memory", "memory/flow", "flow"},
	} {
		scenario, rate, cpu := "target/"+w[1], w[2]+"/s", w[2]+" µs"
		peer := r.highest(scenario, rate, allPeers)
		g.row(w[0], times(r.lead(scenario, rate, peer)), times(r.lead(scenario, cpu, peer)))
	}
}

func (r *report) targetsTable(g *grid) {
	g.row("Work", "Target", "Measured")
	for _, v := range r.Verdicts {
		if !v.Width {
			g.row(v.Target, v.bound(), boldIf(!v.Met, figures(v.Measured)))
		}
	}
}

func (r *report) rabbitTable(g *grid) {
	g.row("", "Publish ×1", "Publish ×64", "Publish ×1,000", "8 × batches of 100", "Drain")
	for _, client := range rabbitAll {
		cells := []string{title(client)}
		for _, load := range []string{"1", "64", "1000", "batch"} {
			cells = append(cells, r.cost("target/rabbit/publish-"+load, client, "publish"))
		}
		g.row(append(cells, r.cost("target/rabbit/drain", client, "drain"))...)
	}
}

func (r *report) latencyTable(g *grid) {
	g.row("", "Latency p50 and p99, 3 ms apart", "The same, 1 ms apart", "Drain while 1% fail", "Healthy latency at 2,000 a second, while 1% fail")
	for _, client := range rabbitTuned {
		latency := func(name string) string {
			scenario := "target/rabbit/" + name
			if !takesPart(scenario, client) {
				return ""
			}
			return dots(figures(r.median(scenario, client, "p50 ms")), figures(r.median(scenario, client, "p99 ms"))+" ms")
		}
		g.row(title(client), latency("latency"), latency("latency-1ms"), r.cost("target/rabbit/drain-failing", client, "drain"), latency("paced-failing"))
	}
}

func (r *report) pubsubTable(g *grid) {
	g.row("", "Publish ×1", "Publish ×64", "Publish ×1,000", "Drain, pull mode", "Drain, stream mode")
	for _, client := range pubsubAll {
		cells := []string{title(client)}
		for _, load := range []string{"1", "64", "1000"} {
			cells = append(cells, r.cost("target/pubsub/publish-"+load, client, "publish"))
		}
		puller := strings.Replace(client, "ferry", "ferry-pull", 1)
		g.row(append(cells, r.cost("target/pubsub/drain-pull", puller, "drain"), r.cost("target/pubsub/drain-stream", client, "drain"))...)
	}
}

func (r *report) memoryTable(g *grid) {
	const flow = "target/memory/flow"
	g.row("", "Publish to handler", "Allocations")
	for _, client := range memoryAll {
		g.row(title(client), r.cost(flow, client, "flow"), figures(r.median(flow, client, "flow allocs")))
	}
}

func (r *report) telemetryTable(g *grid) {
	g.row("CPU from publish to handler", "With no provider", "Of which telemetry", "With the SDK")
	for _, broker := range []string{onRabbit, inMemory} {
		scenario := "target/" + broker + "/telemetry"
		off := r.median(scenario, "ferry", "flow µs")
		g.row(brokerNames[broker], figures(off)+" µs", fmt.Sprintf("%.2f µs", off*r.median(scenario, "ferry", "telemetry %")/100),
			figures(r.median(scenario, "ferry-otel", "flow µs"))+" µs")
	}
}

func (r *report) widthTable(g *grid) {
	g.row("", "RabbitMQ publish", "RabbitMQ drain", "Pub/Sub publish", "Pub/Sub drain, pull mode")
	for _, w := range [][2]string{
		{"16 B bodies", "body-16B"}, {"4 KiB bodies", "body-4KiB"}, {"256 KiB bodies", "body-256KiB"}, {"5 MB bodies", "body-5MB"},
		{"No headers", "headers-0"}, {"30 headers", "headers-30"}, {"Classic queue", "classic"}, {"TLS", "tls"},
		{"20 ms away, ×1", "far-publish-1"}, {"20 ms away, ×64", "far-publish-64"}, {"20 ms away, ×1,000", "far-publish-1000"},
		{"20 ms away", "far-drain"}, {"16 handlers of 1 ms", "handler-1ms"},
	} {
		cells := []string{w[0]}
		for _, broker := range []string{onRabbit, onPubSub} {
			s := scenarioNamed("width/" + broker + "/" + w[1])
			for _, phase := range []string{"publish", "drain"} {
				text := ""
				if s.load.Work == phase || s.load.Work == "cycle" {
					lead := r.lead(s.name, phase+"/s", allPeers...)
					text = dots(figures(r.median(s.name, s.clients[0], phase+"/s")), boldIf(lead < 1, times(lead)))
				}
				cells = append(cells, text)
			}
		}
		g.row(cells...)
	}
}

func (r *report) growthTable(g *grid) {
	g.row("", "RabbitMQ", "Pub/Sub, pull mode", "Memory")
	for _, f := range [][2]string{
		{"Ordered, 100 keys", "ordered"}, {"Priority", "priority"}, {"Batch handler", "batch"}, {"Typed messages", "typed"},
		{"`Pull`", "pull"}, {"Push", "push"}, {"Delayed by 1 s", "delayed"}, {"Each retried after 200 ms", "retries"},
		{"Replay", "replay"}, {"Redrive", "redrive"},
	} {
		cells := []string{f[0]}
		for _, broker := range []string{onRabbit, onPubSub, inMemory} {
			name := "growth/" + broker + "/" + f[1]
			large := scenarioNamed(name + "-x10")
			if large.name == "" {
				cells = append(cells, "")
				continue
			}
			longer, from, to := r.growth(name)
			text := dots(figures(r.median(large.name, large.clients[0], "flow/s")), boldIf(longer > aboutTenfold, times(longer)))
			if broker != inMemory {
				text = dots(text, boldIf(to-from > aboutFlat, fmt.Sprintf("%.0f to %.0f MiB", from, to)))
			}
			cells = append(cells, text)
		}
		g.row(cells...)
	}
}

func (r *report) subscriptionsTable(g *grid) {
	g.row("Subscriptions", "First `Open`", "Later `Open`", "Idle CPU", "Idle memory", "Publish ×64")
	for _, broker := range []string{onRabbit, onPubSub} {
		for _, n := range subscriptionCounts {
			of := func(metric string) float64 {
				return r.median(fmt.Sprintf("growth/%s/subscriptions-%d", broker, n), "ferry", metric)
			}
			g.row(brokerNames[broker]+", "+figures(float64(n)), figures(1000*of("create s"))+" ms", figures(1000*of("open s"))+" ms",
				fmt.Sprintf("%.2f%%", of("idle CPU %")), figures(of("MiB"))+" MiB", figures(of("publish/s")))
		}
	}
}

func (r *report) processesTable(g *grid) {
	g.row("", "1 process", "2 processes", "4 processes", "2 processes, 1 s handlers")
	for _, broker := range []string{onRabbit, onPubSub} {
		cells := []string{brokerNames[broker]}
		for _, name := range []string{"processes-1", "processes-2", "processes-4", "replica-1s"} {
			s := scenarioNamed("growth/" + broker + "/" + name)
			cells = append(cells, dots(figures(r.median(s.name, s.clients[0], "drain/s")), fmt.Sprintf("%.0f%%", r.median(s.name, s.clients[0], "least share %"))))
		}
		g.row(cells...)
	}
}
