//! The name at each address of a file, against binutils and LLVM. No timer has to land there.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use cgperf_record::FileOffset;
use cgperf_symbols::{
    CodeName, Contents, FileError, FileIdentity, FileKey, Opener, Roots, Scope, Store, Tables,
};
use cgperf_tests::{output_of, repository, tool};
use tempfile::TempDir;

struct Workshop(TempDir);

impl Workshop {
    fn with_tools(tools: &[&str]) -> Option<Self> {
        tools.iter().all(|name| tool(name).is_some()).then(|| Self(tempfile::tempdir().unwrap()))
    }

    #[track_caller]
    fn shell(&self, line: &str) -> String {
        let mut shell = Command::new("sh");
        output_of(
            shell
                .args(["-ec", line])
                .env("W", repository().join("tests/workload"))
                .current_dir(self.0.path()),
        )
    }

    /// The addresses of a function's instructions.
    fn instructions(&self, file: &str, function: &str) -> Vec<u64> {
        let listing =
            self.shell(&format!("objdump --no-show-raw-insn --disassemble={function} {file}"));
        let found: Vec<_> = listing
            .lines()
            .filter_map(|line| u64::from_str_radix(line.split_once(":\t")?.0.trim(), 16).ok())
            .collect();
        assert!(!found.is_empty(), "{listing}");
        found
    }

    fn open(&self, file: &str) -> Program {
        let (headers, path) =
            (self.shell(&format!("readelf -lnW {file}")), self.0.path().join(file));
        let code =
            headers.lines().find(|line| line.contains("LOAD") && line.contains("R E")).unwrap();
        let field = |index| {
            u64::from_str_radix(&code.split_whitespace().nth(index).unwrap()[2..], 16).unwrap()
        };
        Program { store: Store::new(256 << 20, None), path, bias: field(2) - field(1) }
    }

    /// Innermost first.
    fn llvms_calls(&self, file: &str, addresses: &[u64]) -> Vec<Vec<String>> {
        let addresses: Vec<_> = addresses.iter().map(|address| format!("{address:#x}")).collect();
        let answer = self.shell(&format!(
            "llvm-symbolizer-19 --output-style=JSON --obj {file} {}",
            addresses.join(" ")
        ));
        let answer: serde_json::Value = serde_json::from_str(&answer).unwrap();
        let call = |frame: &serde_json::Value| {
            format!("{}:{}", frame["FunctionName"].as_str().unwrap(), frame["Line"])
        };
        crate::list(&answer)
            .iter()
            .map(|it| crate::list(&it["Symbol"]).iter().map(call).collect())
            .collect()
    }
}

struct Program {
    store: Store,
    path: PathBuf,
    /// Its code's addresses less their offsets.
    bias: u64,
}

impl Opener for Program {
    fn open(&self) -> Result<Arc<dyn Contents>, FileError> {
        Ok(Arc::new(File::open(&self.path)?))
    }

    fn path(&self) -> &Path {
        &self.path
    }

    fn roots(&self) -> Roots {
        Roots { own: vec![Arc::new(File::open("/").unwrap())], includes_host: false }
    }
}

impl Program {
    fn name(&self, address: u64) -> CodeName {
        let key = FileKey::File(Scope::Live, FileIdentity::of(&self.path.metadata().unwrap()));
        let load = |need| self.store.load(&key, need, self);
        Tables::new(&self.store, &key, &load)
            .name("program", FileOffset(address - self.bias), true)
            .unwrap()
    }

    fn function(&self, address: u64) -> Option<String> {
        self.name(address).calls.pop()?.function
    }

    fn calls(&self, addresses: &[u64]) -> Vec<Vec<String>> {
        let call = |call: cgperf_symbols::Call| {
            format!("{}:{}", call.function.unwrap_or_default(), call.source.map_or(0, |at| at.line))
        };
        addresses
            .iter()
            .map(|&address| self.name(address).calls.into_iter().map(call).collect())
            .collect()
    }
}

#[test]
fn plt_entries_are_named() {
    let Some(shop) = Workshop::with_tools(&["cc", "ld.lld", "aarch64-linux-gnu-gcc"]) else {
        return;
    };
    for (compiler, objdump) in [
        ("cc", "objdump"),
        ("cc -Wl,-z,now", "objdump"),
        ("cc -fuse-ld=lld", "objdump"),
        ("aarch64-linux-gnu-gcc", "aarch64-linux-gnu-objdump"),
    ] {
        let listing = shop.shell(&format!(
            "{compiler} -O2 -Wl,--build-id $W/stacks.c -o program; {objdump} -d -j .plt program"
        ));
        let entries: Vec<_> = listing
            .lines()
            .filter_map(|line| line.strip_suffix("@plt>:")?.split_once(" <"))
            .filter(|(_, name)| !name.contains('-'))
            .collect();
        assert!(entries.len() > 20, "{listing}");
        let program = shop.open("program");
        for (address, name) in entries {
            assert_eq!(
                program.function(u64::from_str_radix(address, 16).unwrap()),
                Some(format!("{name}@plt")),
                "{compiler}"
            );
        }
    }
}

#[test]
fn an_assembly_function_without_a_type_has_its_own_name() {
    let Some(shop) = Workshop::with_tools(&["cc"]) else { return };
    shop.shell("printf '.globl untyped\\nuntyped: nop; nop; ret\\n' > untyped.s; cc -O2 -Wl,-z,noexecstack $W/stacks.c untyped.s -o program");
    let program = shop.open("program");
    for address in shop.instructions("program", "untyped") {
        assert_eq!(program.function(address).as_deref(), Some("untyped"));
    }
}

#[test]
fn a_stripped_function_is_known_by_its_start() {
    let Some(shop) = Workshop::with_tools(&["cc"]) else { return };
    shop.shell("cc -O2 $W/stacks.c -o whole; strip whole -o stripped");
    let program = shop.open("stripped");
    for function in ["compute", "recurse", "main"] {
        let addresses = shop.instructions("whole", function);
        let start = program.name(addresses[0]).offset;
        for address in addresses {
            assert_eq!(
                (program.function(address), program.name(address).function_start),
                (None, Some(start))
            );
        }
    }
}

#[test]
fn packed_and_split_dwarf_give_the_inlined_calls_that_llvm_finds_in_plain() {
    let Some(shop) = Workshop::with_tools(&["cc", "dwz", "llvm-dwp-19", "llvm-symbolizer-19"])
    else {
        return;
    };
    let split = "cc -O2 -g -gsplit-dwarf -c $W/stacks.c; cc stacks.o -o $P";
    shop.shell("cc -O2 -g $W/stacks.c -o plain");
    let addresses = shop.instructions("plain", "compute");
    let expected = shop.llvms_calls("plain", &addresses);
    assert!(expected.iter().any(|calls| calls.len() == 3));
    for (name, line) in [
        ("packed", "cp plain $P; cp plain twin; dwz -m $PWD/shared $P twin".to_owned()),
        ("standard", "cp plain $P; cp plain twin; dwz -5 -m $PWD/supplement $P twin".to_owned()),
        ("split", split.to_owned()),
        // llvm-dwp can loop for ever on the abbreviations of GCC's DWARF 5.
        (
            "package",
            format!(
                "{}; llvm-dwp-19 -e $P -o $P.dwp; rm stacks.dwo",
                split.replace("-g ", "-gdwarf-4 ")
            ),
        ),
    ] {
        shop.shell(&format!("P={name}; {line}"));
        assert_eq!(shop.open(name).calls(&addresses), expected, "{name}");
    }
}

#[test]
fn stripped_go_with_cgo_has_the_names_and_inlined_calls_of_its_dwarf() {
    let Some(shop) = Workshop::with_tools(&["go", "ld.lld", "llvm-symbolizer-19"]) else { return };
    for linker in ["bfd", "lld"] {
        let flags =
            format!("-buildmode=pie -ldflags '-compressdwarf=false -extldflags=-fuse-ld={linker}'");
        shop.shell(&format!(
            "CGO_ENABLED=1 CC=gcc go build {flags} -o whole $W/growing.go; strip whole -o stripped"
        ));
        let addresses = shop.instructions("whole", "main.grow");
        let expected = shop.llvms_calls("whole", &addresses);
        assert!(expected.iter().any(|calls| calls.len() == 3));
        assert_eq!(shop.open("stripped").calls(&addresses), expected, "{linker}");
    }
}
