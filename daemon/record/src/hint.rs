//! Why a frame has no name or a stack ends early, and what to do about it.

/// It travels with its frame, so a report has just the hints of the samples that it shows. The
/// numbers are in stored histories and recordings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Hint {
    ShortCopy = 1,
    NoFramePointer = 2,
    KernelDepth = 3,
    JvmFramePointer = 4,
    Fiber = 5,
    NoReturnAddress = 6,
    GoStackGrowth = 7,
    NoUnwindRules = 8,
    NotUnwound = 9,
    AbsentPage = 10,
    LateRules = 11,
    BranchRecordsEnd = 12,
    JavaFrame = 13,
    DeepStack = 14,
    UncopiedWait = 15,
    PythonMap = 16,
    JvmMap = 17,
    NodeMap = 18,
    DotNetMap = 19,
    SymbolMemory = 20,
    JitMemory = 21,
    NoBuildId = 22,
    BuildNotFound = 23,
    OutsideNamespace = 24,
    FileStalled = 25,
    FileFailing = 26,
    Downloading = 27,
    SymbolsEvicted = 28,
    UnknownRuntime = 29,
    RubyOrPhp = 30,
    Unverified = 31,
    ScannedStack = 32,
}

/// `FILE` stands for the frame's file.
const SENTENCES: [(Hint, &str); 32] = [
    (
        Hint::UncopiedWait,
        "Some waits lack callers, since their thread woke before its stack was copied, or its \
         memory could not be read. Their time counts all the same.",
    ),
    (
        Hint::ScannedStack,
        "Some stacks rest on a frame pointer that was found by a scan, since /proc does not give \
         it. Rarely, such a stack has a wrong caller. With BPF there is no need to scan.",
    ),
    (
        Hint::JavaFrame,
        "Some stacks end at a Java frame that could not be verified: its code had been replaced, \
         its JVM had exited, or a virtual thread starts there.",
    ),
    (
        Hint::DeepStack,
        "Some stacks are deeper than is kept, which is 280 KiB and 1,024 interpreted frames. It is \
         as little as 28 KiB on a fiber, and for a hardware event above 250 Hz.",
    ),
    (
        Hint::UnknownRuntime,
        "A runtime of a version that is not known shows only its native frames. Known are CPython \
         3.9 to 3.15, HotSpot 8 to 25 and Node 20 to 26.",
    ),
    (Hint::RubyOrPhp, "Ruby's and PHP's own functions are not shown, only their interpreters'."),
    (
        Hint::Unverified,
        "Some Python, Java or JavaScript frames are [unknown], since their function was freed \
         before it could be read, or their process had only just started or had exited.",
    ),
    (
        Hint::BranchRecordsEnd,
        "Some stacks end where the CPU's branch records do, which hold only the innermost calls, and none from before the \
         session. Use --call-graph dwarf.",
    ),
    (Hint::LateRules, "Some stacks end in a file whose unwind rules could not be had in time."),
    (
        Hint::FileStalled,
        "Names in FILE are late, since reading it has stalled. Check the mount that it is on.",
    ),
    (
        Hint::FileFailing,
        "Names in FILE are late, since it fails to open or read. Check the daemon's LimitNOFILE, \
         and the disk.",
    ),
    (
        Hint::Downloading,
        "Names in FILE are late, since debuginfod has yet to give its debug file. The daemon's \
         log tells of a server that fails.",
    ),
    (
        Hint::SymbolsEvicted,
        "Names in FILE are late, since more programs are in use than there is memory for. Raise \
         limits.symbol_memory and limits.memory.",
    ),
    (
        Hint::ShortCopy,
        "Some stacks are deeper than their copy. Copy more, with --call-graph dwarf,57344.",
    ),
    (
        Hint::NoFramePointer,
        "Some stacks lack callers, since they were walked by frame pointer through code that \
         keeps none. Use --call-graph dwarf, or build with -fno-omit-frame-pointer \
         -mno-omit-leaf-frame-pointer.",
    ),
    (
        Hint::KernelDepth,
        "The kernel cut some stacks at its limit of frames. Use --call-graph dwarf, or raise \
         kernel.perf_event_max_stack.",
    ),
    (
        Hint::JvmFramePointer,
        "Some stacks end in a JVM's compiled code. Use --call-graph auto on a live JVM, or start it \
         with -XX:+PreserveFramePointer.",
    ),
    (
        Hint::Fiber,
        "Some stacks end where a fiber or coroutine starts. What started it is on another stack.",
    ),
    (
        Hint::NoReturnAddress,
        "Some stacks end where unwinding found no return address, as it does at the start of a \
         fiber or with a wrong unwind table.",
    ),
    (
        Hint::GoStackGrowth,
        "Go grows a goroutine's stack from another stack, so samples in runtime.morestack have at \
         most the function that grew and its caller.",
    ),
    (
        Hint::NoUnwindRules,
        "Some stacks end in code that has neither unwind rules that could be read nor frame \
         pointers. Build it with -fasynchronous-unwind-tables.",
    ),
    (
        Hint::NotUnwound,
        "Some stacks came faster than they could be unwound. Lower the rate, or raise \
         limits.session_memory.",
    ),
    (
        Hint::AbsentPage,
        "Some stacks end where the kernel stopped copying them, at a page that was swapped out or \
         had never been used.",
    ),
    (
        Hint::PythonMap,
        "Python's own functions are missing. They need --call-graph auto and the capability \
         stack_capture (see `perfctl info`), or Python 3.12 or later with -X perf.",
    ),
    (
        Hint::JvmMap,
        "Some JVM frames have no names. Use --call-graph auto on HotSpot 8 to 25, or run `jcmd PID \
         Compiler.perfmap`, or set attach_to_jvms in the daemon's config.",
    ),
    (
        Hint::NodeMap,
        "Some Node frames have no names. WebAssembly needs --perf-basic-prof, and so does \
         JavaScript without --call-graph auto and the capability stack_capture (see `perfctl info`).",
    ),
    (Hint::DotNetMap, "Some .NET frames have no names. Start it with DOTNET_PerfMapEnabled=1."),
    (
        Hint::SymbolMemory,
        "FILE has more symbols or source lines than limits.symbol_memory allows for; raise that \
         for all of them.",
    ),
    (
        Hint::JitMemory,
        "A perf map or jitdump has more names than limits.symbol_memory allows for; raise that \
         for all of them.",
    ),
    (
        Hint::NoBuildId,
        "FILE has no names: the recording has no build id for it, and no file here can be shown \
         to be the one that was mapped. Link it with --build-id, and record with --buildid-mmap.",
    ),
    (
        Hint::BuildNotFound,
        "FILE has no names: no file with its build id is here. Put that build under symbol_roots, \
         and import again.",
    ),
    (
        Hint::OutsideNamespace,
        "Some samples are of processes outside the daemon's pid namespace, which have no names. \
         Run it in the host's pid namespace.",
    ),
];

impl Hint {
    pub fn from_number(number: u64) -> Option<Self> {
        SENTENCES.iter().map(|(hint, _)| *hint).find(|hint| *hint as u64 == number)
    }

    /// Whether it says why a stack ends early.
    pub fn is_of_stack(self) -> bool {
        self < Self::PythonMap
    }

    /// Whether its frame gets a better name once the cause has passed.
    pub fn is_late(self) -> bool {
        matches!(
            self,
            Self::FileStalled | Self::FileFailing | Self::Downloading | Self::SymbolsEvicted
        )
    }

    pub fn names_file(self) -> bool {
        self.is_late() || matches!(self, Self::SymbolMemory | Self::NoBuildId | Self::BuildNotFound)
    }

    pub fn sentence(self, file: &str) -> String {
        let found = SENTENCES.iter().find(|(hint, _)| *hint == self);
        found.map_or(String::new(), |(_, sentence)| sentence.replace("FILE", file))
    }
}
