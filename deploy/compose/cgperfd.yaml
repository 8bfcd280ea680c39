sessions:
  always-on: {cgroup: /, events: ["cpu-clock:I"], frequency: 99, symbols_only: true, history: true}
  waits: {cgroup: /, preset: waits, symbols_only: true, history: true}
  counters: {cgroup: /, events: [cycles, instructions], counting: true, history: true, optional: true}
listeners:
  http: 0.0.0.0:7471
discovery:
  docker_socket: /var/run/docker.sock
push:
  pyroscope: {protocol: pyroscope, url: "http://pyroscope:4040"}
