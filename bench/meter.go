package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/metrics"
	"runtime/pprof"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/google/pprof/profile"
)

// usage is what has been spent so far.
type usage struct {
	process, machine time.Duration
	allocations      uint64
}

func spent() usage {
	var self syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &self) // fails only for a bad argument
	var mem runtime.MemStats
	runtime.ReadMemStats(&mem)
	u := usage{process: time.Duration(self.Utime.Nano() + self.Stime.Nano()), allocations: mem.Mallocs}
	if stat, err := os.ReadFile("/proc/stat"); err == nil { // Linux only
		var user, nice, system, idle, wait, irq, soft int64
		_, _ = fmt.Sscanf(string(stat), "cpu %d %d %d %d %d %d %d", &user, &nice, &system, &idle, &wait, &irq, &soft)
		u.machine = time.Duration(user+nice+system+irq+soft) * 10 * time.Millisecond
	}
	return u
}

// phase records the cost of work, which returns how many messages it moved and in what time.
func (t *trial) phase(name string, work func() (int, time.Duration, error)) error {
	runtime.GC()
	var cpu bytes.Buffer
	profiled := t.Profile != "" || t.Attribute
	if profiled {
		if err := pprof.StartCPUProfile(&cpu); err != nil {
			return err
		}
	}
	from := spent()
	n, took, err := work()
	to := spent()
	pprof.StopCPUProfile()
	if err != nil {
		return err
	}
	if n == 0 {
		return errors.New("no message moved")
	}
	own := to.process - from.process
	t.sample[name+"/s"] = float64(n) / took.Seconds()
	t.sample[name+" µs"] = micros(own) / float64(n)
	t.sample[name+" allocs"] = float64(to.allocations-from.allocations) / float64(n)
	if to.machine > 0 && t.Broker != inMemory {
		t.sample[name+" broker µs"] = max(micros(to.machine-from.machine-own), 0) / float64(n)
	}
	if t.Attribute {
		if t.sample["telemetry %"], err = telemetryShare(cpu.Bytes()); err != nil {
			return err
		}
	}
	if t.Profile == "" {
		return nil
	}
	runtime.GC() // the allocation profile is as of the last collection
	var allocs bytes.Buffer
	return errors.Join(
		pprof.Lookup("allocs").WriteTo(&allocs, 0),
		os.WriteFile(t.Profile+"-"+name+".cpu.prof", cpu.Bytes(), 0o600),
		os.WriteFile(t.Profile+"-"+name+".allocs.prof", allocs.Bytes(), 0o600))
}

// telemetryShare returns the percentage of a CPU profile that is in or under
// Ferry's telemetry. That cannot be compiled out, so there is no run to compare with.
func telemetryShare(cpu []byte) (float64, error) {
	p, err := profile.ParseData(cpu)
	if err != nil {
		return 0, err
	}
	isTelemetry := func(l profile.Line) bool {
		return slices.ContainsFunc([]string{"messaging/telemetry.go", "messaging/observe.go", "messaging/propagation.go", "go.opentelemetry.io/"},
			func(part string) bool { return strings.Contains(l.Function.Filename, part) })
	}
	var all, telemetry int64
	for _, s := range p.Sample {
		all += s.Value[0]
		if slices.ContainsFunc(s.Location, func(l *profile.Location) bool { return slices.ContainsFunc(l.Line, isTelemetry) }) {
			telemetry += s.Value[0]
		}
	}
	if all == 0 {
		return 0, errors.New("the CPU profile is empty; raise -scale")
	}
	return 100 * float64(telemetry) / float64(all), nil
}

// held returns the MiB of live heap and stacks, as of the last collection.
func held() float64 {
	s := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/memory/classes/heap/stacks:bytes"}}
	metrics.Read(s)
	return float64(s[0].Value.Uint64()+s[1].Value.Uint64()) / (1 << 20)
}

// watchMemory returns a function that ends the watch, and tells by how many MiB held rose at most.
func watchMemory() func() float64 {
	runtime.GC()
	base, stop, peak := held(), make(chan struct{}), make(chan float64)
	go func() {
		most := base
		for tick := time.Tick(5 * time.Millisecond); ; most = max(most, held()) {
			select {
			case <-tick:
			case <-stop:
				peak <- most - base
				return
			}
		}
	}()
	return func() float64 { close(stop); return <-peak }
}

func micros(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
