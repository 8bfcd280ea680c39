// The OpenTelemetry collector's own OTLP receiver. It prints its two addresses, for HTTP and gRPC,
// and then a line of JSON for each sample that it takes.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"sync"

	"go.opentelemetry.io/collector/component/componenttest"
	"go.opentelemetry.io/collector/confmap"
	"go.opentelemetry.io/collector/consumer/xconsumer"
	"go.opentelemetry.io/collector/pdata/pprofile"
	"go.opentelemetry.io/collector/receiver/otlpreceiver"
	"go.opentelemetry.io/collector/receiver/receivertest"
	"go.opentelemetry.io/collector/receiver/xreceiver"
)

type line struct {
	Resource map[string]any `json:"resource"`
	Type     string         `json:"type"`
	Period   int64          `json:"period"`
	Value    int64          `json:"value"`
	// Leaf first. A frame without a function has an empty name.
	Stack []string `json:"stack"`
}

var output sync.Mutex

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func names(tables pprofile.ProfilesDictionary, sample pprofile.Sample) []string {
	var stack []string
	for _, index := range tables.StackTable().At(int(sample.StackIndex())).LocationIndices().All() {
		name := ""
		if lines := tables.LocationTable().At(int(index)).Lines(); lines.Len() > 0 {
			function := tables.FunctionTable().At(int(lines.At(0).FunctionIndex()))
			name = tables.StringTable().At(int(function.NameStrindex()))
		}
		stack = append(stack, name)
	}
	return stack
}

// A sample has values, or else a timestamp for each time that it was taken.
func value(sample pprofile.Sample) int64 {
	if sample.Values().Len() == 0 {
		return int64(sample.TimestampsUnixNano().Len())
	}
	var sum int64
	for _, part := range sample.Values().All() {
		sum += part
	}
	return sum
}

func consume(_ context.Context, profiles pprofile.Profiles) error {
	output.Lock()
	defer output.Unlock()
	tables, encoder := profiles.Dictionary(), json.NewEncoder(os.Stdout)
	for _, resource := range profiles.ResourceProfiles().All() {
		attributes := resource.Resource().Attributes().AsRaw()
		for _, scope := range resource.ScopeProfiles().All() {
			for _, profile := range scope.Profiles().All() {
				kind := tables.StringTable().At(int(profile.SampleType().TypeStrindex()))
				for _, sample := range profile.Samples().All() {
					check(encoder.Encode(line{attributes, kind, profile.Period(), value(sample), names(tables, sample)}))
				}
			}
		}
	}
	return nil
}

func freeAddress() string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	check(listener.Close())
	return listener.Addr().String()
}

func main() {
	factory, http, grpc := otlpreceiver.NewFactory(), freeAddress(), freeAddress()
	config := factory.CreateDefaultConfig()
	protocols := map[string]any{"http": map[string]any{"endpoint": http}, "grpc": map[string]any{"endpoint": grpc}}
	check(confmap.NewFromStringMap(map[string]any{"protocols": protocols}).Unmarshal(config))
	next, err := xconsumer.NewProfiles(consume)
	check(err)
	settings := receivertest.NewNopSettings(factory.Type())
	receiver, err := factory.(xreceiver.Factory).CreateProfiles(context.Background(), settings, config, next)
	check(err)
	check(receiver.Start(context.Background(), componenttest.NewNopHost()))
	fmt.Println(http, grpc)

	// It ends with its input.
	_, err = io.Copy(io.Discard, os.Stdin)
	check(err)
}
