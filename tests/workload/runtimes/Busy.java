public class Busy {
    static long fibonacci(int n) {
        return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
    }

    public static void main(String[] arguments) {
        long sum = 0;
        for (long start = System.nanoTime(); System.nanoTime() - start < 5_000_000_000L; ) {
            sum += fibonacci(30);
        }
        System.out.println(sum);
    }
}
