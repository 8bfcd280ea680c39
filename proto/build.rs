use std::error::Error;
use std::path::PathBuf;

use prost::Message;

/// Messages whose JSON and YAML forms are just their fields.
const PLAIN: &str = "SessionSpec Plan PlannedGroup PlannedEvent ImpliedField Cost Session Accounting \
    StreamAccounting Starvation GetHostInfoResponse Capability KnownEvent KnownCgroup Gap StoredHistory \
    Reach Build MemoryUse MemoryReading";

/// Fields that are left out when unset.
const OPTIONAL: [(&str, &str); 6] = [
    ("MemoryUse", "pressure_some_ns pressure_full_ns"),
    ("SessionSpec", ""),
    ("Session", "reach cpu_model units builds memory"),
    ("PlannedEvent", "sample_period sample_freq"),
    ("Cost", "threads fork_ns"),
    (
        "Starvation",
        "quota_cgroup quota_cpus throttled_ns throttled_periods pressure_some_ns pressure_full_ns",
    ),
];

/// The names of `Accounting`'s plain numbers, and the numbers in that order.
fn list_counts(names: &[&str]) -> String {
    let size = names.len();
    let each =
        |prefix: &str| names.iter().map(|name| format!("{prefix}{name},")).collect::<String>();
    format!(
        "impl Accounting {{
            pub const COUNTS: [&str; {size}] = {names:?};
            fn counts(&self) -> [u64; {size}] {{ [{}] }}
            fn counts_mut(&mut self) -> [&mut u64; {size}] {{ [{}] }}
        }}",
        each("self."),
        each("&mut self."),
    )
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=cgperf");
    let files = protox::compile(["cgperf/v1/service.proto"], ["."])?;
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("descriptors.bin"), files.encode_to_vec())?;

    let mut builder = tonic_prost_build::configure()
        .boxed(".cgperf.v1.Sample.detail")
        .boxed(".cgperf.v1.SampleDetail.spe")
        .btree_map(".")
        .type_attribute(".cgperf.v1.SessionSpec", "#[derive(serde::Deserialize)]");
    for message in PLAIN.split_whitespace() {
        builder =
            builder.type_attribute(format!(".cgperf.v1.{message}"), "#[derive(serde::Serialize)]");
    }
    builder =
        builder.type_attribute(".cgperf.v1.SessionSpec", "#[serde(default, deny_unknown_fields)]");

    for message in files.file.iter().flat_map(|file| &file.message_type) {
        if !PLAIN.split_whitespace().any(|name| name == message.name()) {
            continue;
        }
        if message.name() == "Accounting" {
            let numbers =
                message.field.iter().filter(|it| it.r#type().as_str_name() == "TYPE_UINT64");
            let names: Vec<_> = numbers.map(|field| field.name()).collect();
            std::fs::write(out.join("counts.rs"), list_counts(&names))?;
        }
        for field in &message.field {
            let mut options = Vec::new();
            let kind = field.type_name().rsplit('.').next().unwrap_or_default();
            let is_enum = ["Attach", "CallGraph", "FilterPlace", "State"].contains(&kind);
            if is_enum {
                options.push(format!("serialize_with = \"crate::text::write_name::<{kind}, _>\""));
                options.push(format!("deserialize_with = \"crate::text::read_name::<{kind}, _>\""));
            }
            match (message.name(), field.name()) {
                ("SessionSpec", "duration_ns") => {
                    options.push("rename = \"duration\", with = \"crate::text::duration\"".into());
                }
                (
                    "SessionSpec",
                    "frequency" | "period" | "ring_bytes" | "unwind_bytes" | "user_stack_bytes",
                ) => {
                    options.push("deserialize_with = \"crate::text::number\"".into());
                }
                ("SessionSpec", "events" | "branch_filter" | "user_regs" | "intr_regs") => {
                    options.push("deserialize_with = \"crate::text::one_or_many\"".into());
                }
                _ => {}
            }
            let optional = OPTIONAL.iter().any(|(name, fields)| {
                *name == message.name()
                    && (fields.is_empty() || fields.split(' ').any(|name| name == field.name()))
            });
            if optional || is_enum {
                options.push("skip_serializing_if = \"crate::text::is_unset\"".into());
            }
            if !options.is_empty() {
                let path = format!(".cgperf.v1.{}.{}", message.name(), field.name());
                builder =
                    builder.field_attribute(path, format!("#[serde({})]", options.join(", ")));
            }
        }
    }
    Ok(builder.compile_fds(files)?)
}
