import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Paths;

/**
 * Loads, compiles and unloads classes, under a busy collector: Churn GENERATIONS.
 *
 * The thread is named gN while outer_N and inner_N run, which tells a right name from a wrong one.
 */
public class Churn {
    public static class Made implements Runnable {
        static Object kept;

        static int inner_1000(int step) {
            kept = new int[step % 64];
            return String.valueOf(step).length();
        }

        static int outer_1000() {
            int total = 0;
            for (int step = 0; step < 200_000; step++) total += inner_1000(step);
            return total;
        }

        public void run() {
            kept = outer_1000();
        }
    }

    static class Loader extends ClassLoader {
        Class<?> define(byte[] bytes) {
            return defineClass(null, bytes, 0, bytes.length);
        }
    }

    public static void main(String[] arguments) throws Exception {
        String original = new String(Files.readAllBytes(Paths.get("Churn$Made.class")), StandardCharsets.ISO_8859_1);
        for (int generation = 1000; generation < 1000 + Integer.parseInt(arguments[0]); generation++) {
            Files.write(Paths.get("/proc/thread-self/comm"), ("g" + generation).getBytes());
            byte[] renamed = original.replace("_1000", "_" + generation).getBytes(StandardCharsets.ISO_8859_1);
            ((Runnable) new Loader().define(renamed).getConstructor().newInstance()).run();
            if (generation % 50 == 0) System.gc();
        }
    }
}
