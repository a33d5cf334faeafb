// Command bench measures Ferry beside Watermill, Go CDK, the raw clients and a
// hand-tuned ceiling, on a private RabbitMQ node and Google's Pub/Sub emulator.
// The method and the latest figures are in docs/performance.md.
//
// This process runs the brokers and the delay proxies. Each sample is taken in
// a child process, so its CPU and heap are those of one client alone.
package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
)

var (
	only     = flag.String("run", "", "measure only the cells whose `name`, set/broker/scenario/client, matches this regular expression")
	list     = flag.Bool("list", false, "print the names of the cells, and measure nothing")
	rounds   = flag.Int("rounds", 0, "samples of each cell, in place of its own number")
	scale    = flag.Float64("scale", 1, "multiplies every cell's time and message count")
	profiles = flag.String("profile", "", "write CPU and allocation profiles of Ferry's cells to this `folder`")
	jsonPath = flag.String("json", "", "write the results to this `file`")
	update   = flag.Bool("update", false, "keep the -json file's results for the scenarios that this run leaves out")
	svgPath  = flag.String("svg", "", "draw the chart in this `file`")
	pages    = flag.String("pages", "", "write the marked tables of these comma-separated Markdown `files`")
	before   = flag.String("before", "", "an earlier build of this `program`, whose Ferry runs as one more client")
	amqpURL  = flag.String("rabbit", "", "the amqp:// `URL` of a disposable broker, to use in place of a private node")
	emulator = flag.String("emulator", "", "the `host:port` of a running emulator, to use in place of a private one")
)

func main() {
	log.SetFlags(0)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	var err error
	if encoded := os.Getenv(cellVariable); encoded != "" {
		err = serveCell(ctx, encoded)
	} else {
		flag.Parse()
		err = run(ctx)
	}
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	chosen, err := choose(*only)
	if err != nil {
		return err
	}
	if *list {
		for _, s := range chosen {
			for _, client := range s.clients {
				fmt.Println(s.name + "/" + client)
			}
		}
		return nil
	}
	if *profiles != "" {
		if err := os.MkdirAll(*profiles, 0o750); err != nil {
			return err
		}
	}
	r := newReport()
	if *update {
		if err := r.load(*jsonPath); err != nil {
			return err
		}
	}
	var b brokers
	defer b.close()
	var failures []error
	for _, s := range chosen {
		at, err := b.endpoint(ctx, s.load)
		if err != nil {
			return err
		}
		res, err := measure(ctx, s, at)
		if ctx.Err() != nil {
			failures = append(failures, ctx.Err()) // the finished scenarios are still reported
			break
		}
		failures = append(failures, err)
		r.Results[s.name] = res
		printResult(s, res)
	}
	r.judge()
	failures = append(failures, r.write(*jsonPath, *svgPath))
	for page := range strings.FieldsFuncSeq(*pages, func(c rune) bool { return c == ',' }) {
		failures = append(failures, r.rewrite(page))
	}
	return errors.Join(failures...)
}

// choose returns the scenarios with only the clients that pattern matches.
func choose(pattern string) ([]scenario, error) {
	re, err := regexp.Compile(pattern)
	if err != nil {
		return nil, fmt.Errorf("-run: %w", err)
	}
	var chosen []scenario
	for _, s := range scenarios() {
		s.clients = slices.DeleteFunc(slices.Clone(s.clients), func(c string) bool { return !re.MatchString(s.name + "/" + c) })
		if len(s.clients) == 0 {
			continue
		}
		if *before != "" && isFerry(s.clients[0]) {
			s.clients = append(s.clients, s.clients[0]+earlier)
		}
		chosen = append(chosen, s)
	}
	if len(chosen) == 0 && !*update {
		return nil, fmt.Errorf("-run %q matches no cell; -list shows them", pattern)
	}
	return chosen, nil
}

// earlier ends the name of a client that the -before program runs.
const earlier = "-before"

// measure takes the clients in turn, from a different one in each round, so
// that the machine's drift falls on all alike.
func measure(ctx context.Context, s scenario, at endpoint) (result, error) {
	samples := map[string][]sample{}
	var failures []error
	for round := range cmp.Or(*rounds, s.rounds) {
		for i := range s.clients {
			name := s.clients[(i+round)%len(s.clients)]
			client, old := strings.CutSuffix(name, earlier)
			c, program := newCell(s.load, client, at, *scale), ""
			if old {
				program = *before
			} else if *profiles != "" && isFerry(client) {
				c.Profile = filepath.Join(*profiles, fmt.Sprintf("%s-%s-%d", strings.ReplaceAll(s.name, "/", "-"), client, round))
			}
			got, err := c.runIn(ctx, program)
			if err != nil {
				failures = append(failures, fmt.Errorf("%s/%s: %w", s.name, name, err))
				continue
			}
			samples[name] = append(samples[name], got)
		}
	}
	return summarize(samples), errors.Join(failures...)
}

func newCell(l load, client string, at endpoint, scale float64) *cell {
	l.Body, l.Headers = cmp.Or(l.Body, 256), max(cmp.Or(l.Headers, 1), 0)
	l.Publishers, l.Batch = cmp.Or(l.Publishers, 1), cmp.Or(l.Batch, 1)
	l.Time = time.Duration(scale * float64(cmp.Or(l.Time, time.Second)))
	l.Count = max(int(scale*float64(l.Count)), l.Publishers*l.Batch)
	return &cell{load: l, endpoint: at, Client: client, Topic: "bench-" + strings.ToLower(rand.Text()[:10])}
}
