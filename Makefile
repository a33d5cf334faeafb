# make test   run every test, on the brokers that can be had here
# make lint   run golangci-lint on all code
# make features   write docs/features.md from a conformance run on every broker
# make schema   write docs/ferry.schema.json from the config struct
# make bench   measure Ferry beside its peers; make figures then writes the results into the docs
# make chaos   run the long fault run, then the memory runs; SEED=2 varies the first
#
# RACE=1 adds the race detector, PKGS narrows the packages, and TESTFLAGS goes
# to go test. FERRY_TEST_RABBITMQ=3.13.7 picks the older RabbitMQ.

PKGS ?= ./...
RABBITMQ := .cache/rabbitmq-4.2.5 .cache/rabbitmq-3.13.7
LINT := .cache/bin/golangci-lint
LINT_VERSION := 2.12.2

MICROMAMBA := $(shell command -v micromamba)
POSTGRES := $(shell command -v postgres) $(wildcard /usr/lib/postgresql/*/bin/postgres)

# $(call install,FOLDER,PACKAGE) leaves nothing behind if it fails.
install = micromamba create --quiet --yes --prefix "$(CURDIR)/$(1)" --override-channels --channel conda-forge $(2) \
	|| { rm -rf "$(1)"; exit 1; }

.PHONY: bench figures test lint schema features chaos brokers
.NOTPARALLEL:

# If an install fails, the tests that need it say so: as a skip, or in CI as a failure.
test:
	-@$(MAKE) --no-print-directory --keep-going --silent brokers
	@scripts/test.sh $(if $(filter 1,$(RACE)),-race) $(TESTFLAGS) $(PKGS)

lint: $(LINT)
	$(LINT) run $(PKGS)
	$(if $(wildcard bench/go.mod),cd bench && ../$(LINT) run ./...)

# CI=true fails a missing broker, which would otherwise drop out of the table.
features: export CI := true
features: export FERRY_TEST_URL :=
features: export FERRY_TEST_RABBITMQ :=
features: export FERRY_CONFORMANCE_OUT := $(CURDIR)/.cache/conformance
features: brokers
	rm -rf "$$FERRY_CONFORMANCE_OUT"
	go test -count=1 -p=1 -run '^TestConformance' ./memory ./rabbit ./gcppubsub
	go run ./conformance/internal/featuretable "$$FERRY_CONFORMANCE_OUT" docs/features.md

schema:
	go test ./internal/repocheck -run TestSchemaIsCurrent -update

bench: .cache/rabbitmq-4.2.5
	cd bench && go run . -json ../.cache/bench.json -svg ../.cache/bench.svg $(BENCHFLAGS)

figures:
	cd bench && go run . -run '^$$' -update -json ../.cache/bench.json -svg ../docs/performance.svg -pages ../README.md,../docs/performance.md

# CI=true fails a missing broker, which would otherwise be skipped.
chaos: export CI := true
chaos: export FERRY_CHAOS := long
chaos: export FERRY_CHAOS_SEED := $(SEED)
chaos: brokers
	go test -count=1 -v -timeout=30m -run '^TestFaults' $(TESTFLAGS) ./internal/chaos
	go test -count=1 -v -timeout=60m -run '^TestMemory' $(TESTFLAGS) ./internal/chaos

brokers: $(if $(MICROMAMBA),$(RABBITMQ) $(if $(strip $(POSTGRES)),,.cache/postgresql))

.cache/rabbitmq-%:
	@echo "Installing RabbitMQ $* into $@"
	@$(call install,$@,rabbitmq-server=$*)

.cache/postgresql:
	@echo "Installing PostgreSQL into $@"
	@$(call install,$@,postgresql)

$(LINT):
	@echo "Installing golangci-lint $(LINT_VERSION) into $@"
ifdef MICROMAMBA
	@$(call install,.cache/golangci-lint,golangci-lint=$(LINT_VERSION))
	@mkdir -p $(@D) && ln -sf ../golangci-lint/bin/golangci-lint $@
else
	GOBIN="$(CURDIR)/$(@D)" go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(LINT_VERSION)
endif
