package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
)

// A report is what a run found.
type report struct {
	Machine  string            `json:"machine"`
	Verdicts []verdict         `json:"targets"`
	Results  map[string]result `json:"results"` // by scenario
}

// A result holds a scenario's figures, by client and metric.
type result map[string]map[string]figure

type figure struct {
	Median  float64   `json:"median"`
	Samples []float64 `json:"samples"` // in rising order
}

// spread is half of the samples' range, in percent of the median.
func (f figure) spread() float64 {
	return 50 * (f.Samples[len(f.Samples)-1] - f.Samples[0]) / f.Median
}

func newReport() *report {
	return &report{
		Machine: fmt.Sprintf("%s, %s/%s, %d cores", runtime.Version(), runtime.GOOS, runtime.GOARCH, runtime.NumCPU()),
		Results: map[string]result{},
	}
}

func summarize(samples map[string][]sample) result {
	res := result{}
	for client, all := range samples {
		res[client] = map[string]figure{}
		for metric := range all[0] {
			var v []float64
			for _, s := range all {
				v = append(v, s[metric])
			}
			slices.Sort(v)
			res[client][metric] = figure{(v[(len(v)-1)/2] + v[len(v)/2]) / 2, v}
		}
	}
	return res
}

func (r *report) load(path string) error {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	return json.Unmarshal(text, r)
}

// write prints the verdicts, and writes each file that has a path.
func (r *report) write(jsonPath, svgPath string) error {
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	for _, v := range r.Verdicts {
		outcome := "MISSED"
		if v.Met {
			outcome = "met"
		}
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\n", v.Target, short(v.Measured), v.bound(), outcome)
	}
	errs := []error{w.Flush()}
	if jsonPath != "" {
		text, err := json.MarshalIndent(r, "", "  ")
		if err != nil {
			return err
		}
		errs = append(errs, os.WriteFile(jsonPath, append(text, '\n'), 0o600))
	}
	if svgPath != "" {
		errs = append(errs, os.WriteFile(svgPath, r.chart(), 0o600))
	}
	return errors.Join(errs...)
}

// printResult prints a row for each client: medians, with the spread of rates and times.
func printResult(s scenario, res result) {
	metrics := map[string]bool{}
	for _, figures := range res {
		for metric := range figures {
			metrics[metric] = true
		}
	}
	columns := slices.Sorted(maps.Keys(metrics))
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w, "%s\t%s\n", s.name, strings.Join(columns, "\t"))
	for _, client := range s.clients {
		fmt.Fprint(w, "  ", client)
		for _, metric := range columns {
			switch f, ok := res[client][metric]; {
			case !ok:
				fmt.Fprint(w, "\tfailed")
			case len(f.Samples) > 1 && (strings.HasSuffix(metric, "/s") || strings.HasSuffix(metric, " ms")):
				fmt.Fprintf(w, "\t%s ±%.0f%%", short(f.Median), f.spread())
			default:
				fmt.Fprint(w, "\t", short(f.Median))
			}
		}
		fmt.Fprintln(w)
	}
	fmt.Fprintln(w)
	note(w.Flush())
}

// short writes whole numbers in full, and others with three digits.
func short(v float64) string {
	if v >= 100 {
		return strconv.FormatFloat(math.Round(v), 'f', 0, 64)
	}
	return strconv.FormatFloat(v, 'g', 3, 64)
}
