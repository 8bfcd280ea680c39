import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.locks.LockSupport;
import java.util.regex.Pattern;
import java.util.stream.Collectors;

/** A service with a pool of threads, each of which handles a request now and then. */
public class Service {
    static final Pattern WORD = Pattern.compile("[0-9]+");

    static long handleRequest() {
        Map<String, Double> prices = new TreeMap<>();
        for (int item = 0; item < 700; item++) {
            prices.put(Integer.toString(ThreadLocalRandom.current().nextInt()), item / 3.0);
        }
        String page = prices.entrySet().stream().map(Object::toString).collect(Collectors.joining("\n"));
        return WORD.matcher(page).results().count();
    }

    static void work() {
        while (handleRequest() > 0) {
            LockSupport.parkNanos(ThreadLocalRandom.current().nextLong(16_000_000_000L));
        }
    }

    public static void main(String[] arguments) throws Exception {
        for (int worker = 0; worker < 16; worker++) {
            new Thread(Service::work).start();
        }
        System.in.read();
        System.exit(0);
    }
}
