// What the daemon's `/api` routes answer, and what a saved page has inside it. Times are milliseconds since 1970.

export interface Event {
  name: string;
  unit: "nanoseconds" | "bytes" | "count";
}

/** Stacks merged from their roots. Node 0 is the root, and a parent comes before its children. */
export interface Tree {
  /** Each with its kind: that of a frame, `label`, or `placeholder` as for `[truncated]`. */
  names: [string, string][];
  /** These have an entry for each node. */
  parents: number[];
  name_of: number[];
  /** By event. The daemon sends only the one that was asked for. */
  own: Record<string, number[]>;
}

export interface Range {
  since: number;
  until: number;
}

export interface View {
  title: string;
  /** The samples, and what became of them. */
  summary: string;
  notes: string[];
  events: Event[];
  /** The one to show. */
  event: string;
  tree: Tree;
  /** Name, own weight and total. They are there when the tree lacks some frames. */
  functions: [string, number, number][] | null;
  /** In a saved page: function, line, and its weight for each event. */
  lines?: [string, string, number[]][];
  served?: Served;
}

export interface Served {
  session: string;
  is_running: boolean;
  keeps_samples: boolean;
  /** `null` without a history. */
  range: Range | null;
  now: number;
  /** The time that was profiled. */
  seconds: number;
  /** What the samples can be broken down by. */
  keys: string[];
  by: string;
  /** Whether one of its values can be chosen. */
  is_selectable: boolean;
  /** Each value with its weight. */
  groups: [string, number][];
}

/** Name and state. */
export type Sessions = [string, string][];

/** Each has names with their weights, heaviest first. */
export interface Relatives {
  callers: [string, number][];
  callees: [string, number][];
  lines: [string, number][];
}

export interface Lane {
  title: string;
  unit: string;
  /** For each step, its rate. `null` where nothing was recorded. */
  values: (number | null)[];
}

export interface Build {
  exe: string;
  id: string;
  /** Of the build that it took over from. */
  earlier_id: string;
  since: number;
}

export interface Timeline extends Range {
  step: number;
  now: number;
  lanes: Lane[];
  /** Time and anonymous bytes, in order. */
  memory: [number, number][];
  /** The steps in which a quota held it back. */
  throttled: number[];
  builds: Build[];
}

export interface Heat extends Range {
  step: number;
  /** For each step. `null` where nothing was recorded. */
  values: (number | null)[];
  /** Single samples are no longer kept for some of it. */
  is_coarse: boolean;
}
