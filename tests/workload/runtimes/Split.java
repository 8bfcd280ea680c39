import java.io.File;
import java.io.RandomAccessFile;
import java.lang.management.ManagementFactory;
import java.lang.management.ThreadMXBean;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;

/** Three quarters of the work are in heavy, and one in light: Split compute|faults ROUNDS. */
public class Split {
    static final int STEPS = 5120, PAGES = 100, PAGE_BYTES = 4096;
    static final ThreadMXBean THREADS = ManagementFactory.getThreadMXBean();

    /** A JVM knows what it has inlined only at safepoints, and a loop without a count has one. */
    static long mix(long total, long step) {
        for (long value = step % 512 + 1; value != 1; total++) value = value % 2 == 0 ? value / 2 : 3 * value + 1;
        return total;
    }

    static long heavy(ByteBuffer memory, int start) {
        long total = 0;
        for (long step = 0; step < 3 * (memory == null ? STEPS : PAGES); step++) {
            total = mix(total, step);
            if (memory != null) memory.put((start + (int) step) * PAGE_BYTES, (byte) 1);
        }
        return total;
    }

    static long light(ByteBuffer memory, int start) {
        long total = 0;
        for (long step = 0; step < (memory == null ? STEPS : PAGES); step++) {
            total = mix(total, step);
            if (memory != null) memory.put((start + (int) step) * PAGE_BYTES, (byte) 1);
        }
        return total;
    }

    static long work(ByteBuffer memory, int rounds) {
        // A compiler can make one of them faster. So in time, the one that is behind runs next.
        long total = 0, lead = 0;
        for (int turn = 0; turn < 2 * rounds; turn++) {
            boolean isHeavy = memory == null ? lead <= 0 : turn % 2 == 0;
            int start = 4 * PAGES * (turn / 2);
            long before = THREADS.getCurrentThreadCpuTime();
            total += isHeavy ? heavy(memory, start) : light(memory, start + 3 * PAGES);
            lead += (THREADS.getCurrentThreadCpuTime() - before) * (isHeavy ? 1 : -3);
        }
        return total;
    }

    static void pause() throws Exception {
        System.out.println("paused");
        System.in.read();
    }

    public static void main(String[] arguments) throws Exception {
        int rounds = Integer.parseInt(arguments[1]);
        ByteBuffer memory = null;
        if (arguments[0].equals("faults")) {
            File path = File.createTempFile("split", null, new File("."));
            try (RandomAccessFile file = new RandomAccessFile(path, "rw")) {
                file.setLength(4L * PAGES * PAGE_BYTES * rounds);
                memory = file.getChannel().map(FileChannel.MapMode.PRIVATE, 0, file.length());
            }
            path.delete();
        }
        // Both functions are compiled by the first pause.
        long total = work(null, 150);
        pause();
        total += work(memory, rounds);
        pause();
        System.exit(total < 0 ? 1 : 0);
    }
}
