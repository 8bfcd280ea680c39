import java.util.concurrent.Executors;
import java.util.concurrent.ThreadPoolExecutor;

/** A pool of which three threads wait for a monitor, and the others for work. */
public class Pooled {
    static final Object STOCK = new Object();
    static int updates;

    static void updateStock() {
        synchronized (STOCK) {
            updates++;
        }
    }

    public static void main(String[] arguments) throws Exception {
        ThreadPoolExecutor pool = (ThreadPoolExecutor) Executors.newFixedThreadPool(11);
        pool.prestartAllCoreThreads();
        synchronized (STOCK) {
            for (int task = 0; task < 3; task++) {
                pool.execute(Pooled::updateStock);
            }
            System.out.println("paused");
            System.in.read();
            System.exit(0);
        }
    }
}
