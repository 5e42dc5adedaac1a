/** A loop that the JIT compiler vectorises. It prints a line once that has surely happened. */
public final class VectorLoop {
    private VectorLoop() {}

    static void scale(float[] out, float[] in) {
        for (int i = 0; i < out.length; i++) {
            out[i] = (float) Math.sqrt(in[i] * in[i] + 1.0f);
        }
    }

    public static void main(String[] arguments) {
        float[] in = new float[4096];
        float[] out = new float[4096];
        for (long round = 0; ; round++) {
            scale(out, in);
            if (round == 200_000) {
                System.out.println("ready");
            }
        }
    }
}
