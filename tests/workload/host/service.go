// A service that handles a request now and then, with the standard library's HTTP stack.
package main

import (
	"compress/gzip"
	"encoding/json"
	"math/rand"
	"net/http"
	"net/http/httptest"
	"os"
	"strconv"
	"time"
)

func handleRequest(answer http.ResponseWriter, _ *http.Request) {
	prices := map[string]float64{}
	for item := 0; item < 700; item++ {
		prices[strconv.Itoa(rand.Int())] = float64(item) / 3
	}
	packed := gzip.NewWriter(answer)
	if json.NewEncoder(packed).Encode(prices) != nil || packed.Close() != nil {
		os.Exit(1)
	}
}

func main() {
	http.HandleFunc("/", handleRequest)
	go func() {
		for {
			http.DefaultServeMux.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest("GET", "/", nil))
			time.Sleep(time.Duration(rand.Intn(1000)) * time.Millisecond)
		}
	}()
	_, _ = os.Stdin.Read(make([]byte, 1))
}
