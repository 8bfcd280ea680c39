# Built into cgperfd. A config file can add to these, or replace one by using its name.

presets:
  ipc:
    events: ['{cycles,instructions}:S']
  cache:
    events: ['{cycles,instructions,cache-references,cache-misses}:S']
  branch-misses:
    events: ['{cycles,instructions,branches,branch-misses}:S']
  faults:
    events: ['{cpu-clock,page-faults,major-faults}:S']
  topdown:
    events: [topdown]
  pgo:
    branch_filter: [any, u]
    branches_optional: true
  spe:
    events: ['arm_spe/jitter=1,name=arm_spe/']
  off-cpu:
    events: [off-cpu]
  waits:
    events: [wait]
  growth:
    events: [retained]
  memory:
    events: [memory-accesses]
    data: true
    phys_data: true
    weight: true

# A report shows each ratio whose two events the session has.
ratios:
  ipc: {numerator: instructions, denominator: cycles}
  cache_miss_ratio: {numerator: cache-misses, denominator: cache-references}
  cache_mpki: {numerator: cache-misses, denominator: instructions, scale: 1000}
  branch_miss_ratio: {numerator: branch-misses, denominator: branches}
  branch_mpki: {numerator: branch-misses, denominator: instructions, scale: 1000}
  l1d_miss_ratio: {numerator: L1-dcache-load-misses, denominator: L1-dcache-loads}
  l1d_mpki: {numerator: L1-dcache-load-misses, denominator: instructions, scale: 1000}
  llc_miss_ratio: {numerator: LLC-load-misses, denominator: LLC-loads}
  llc_mpki: {numerator: LLC-load-misses, denominator: instructions, scale: 1000}
  dtlb_miss_ratio: {numerator: dTLB-load-misses, denominator: dTLB-loads}
  dtlb_mpki: {numerator: dTLB-load-misses, denominator: instructions, scale: 1000}
  faults_per_cpu_second: {numerator: page-faults, denominator: cpu-clock, scale: 1000000000}
