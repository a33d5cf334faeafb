package main

import (
	"fmt"
	"math"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// marked matches a table that the benchmark writes, with the comments around it.
var marked = regexp.MustCompile(`(?s)(<!-- bench: ([a-z]+) -->\r?\n).*?(<!-- end -->)`)

// rewrite replaces each marked table of a Markdown page.
func (r *report) rewrite(path string) error {
	page, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	text := marked.ReplaceAllStringFunc(string(page), func(old string) string {
		parts := marked.FindStringSubmatch(old)
		fill, known := tables[parts[2]]
		if !known {
			err = fmt.Errorf("%s: there is no table %q; see tables.go", path, parts[2])
			return old
		}
		var g grid
		fill(r, &g)
		if strings.Contains(g.String(), "NaN") {
			err = fmt.Errorf("%s: the table %q needs cells that were not measured; run them with -update", path, parts[2])
		}
		return parts[1] + g.String() + parts[3]
	})
	if err != nil {
		return err
	}
	return os.WriteFile(path, []byte(text), 0o600) //nolint:gosec // the path is the user's own flag
}

// A grid is a Markdown table. Its first row is the heading.
type grid struct{ strings.Builder }

func (g *grid) row(cells ...string) {
	heading := g.Len() == 0
	fmt.Fprintf(g, "| %s |\n", strings.Join(cells, " | "))
	if heading {
		fmt.Fprintf(g, "|%s\n", strings.Repeat("---|", len(cells)))
	}
}

// figures writes v with three significant digits, and commas between thousands.
func figures(v float64) string {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(v, 'g', 3, 64), 64)
	text := strconv.FormatFloat(rounded, 'f', -1, 64)
	for at := len(text) - 3; at > 0 && rounded >= 1000; at -= 3 {
		text = text[:at] + "," + text[at:]
	}
	return text
}

func times(ratio float64) string { return figures(ratio) + "×" }

func boldIf(bad bool, text string) string {
	if bad {
		return "**" + text + "**"
	}
	return text
}

// dots joins the figures of one cell.
func dots(parts ...string) string { return strings.Join(parts, " · ") }

// cost is a client's rate, spread and CPU in a phase, or nothing if it has no part in the scenario.
func (r *report) cost(scenario, client, phase string) string {
	if !takesPart(scenario, client) {
		return ""
	}
	rate, ok := r.Results[scenario][client][phase+"/s"]
	if !ok {
		return figures(math.NaN())
	}
	return dots(fmt.Sprintf("%s ±%.0f%%", figures(rate.Median), rate.spread()), figures(r.median(scenario, client, phase+" µs"))+" µs")
}

func takesPart(scenario, client string) bool {
	return slices.Contains(scenarioNamed(scenario).clients, client)
}

func title(client string) string {
	return map[string]string{
		"ferry": "Ferry", "watermill": "Watermill", "watermill-tuned": "Watermill, tuned", "gocdk": "Go CDK", "gocdk-tuned": "Go CDK, tuned",
		"google": "Google's client", "google-tuned": "Google's client, tuned", "amqp091": "amqp091-go",
		"ceiling": "Ceiling", stamped: "Ceiling, with Ferry's fields",
	}[client]
}
