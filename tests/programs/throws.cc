// Every third call of `risky` throws. It prints the calls that returned, and those that threw.
#include <cstdio>
#include <stdexcept>

namespace shop {
__attribute__((noipa)) int risky(int round) {
    if (round % 3 == 0) throw std::runtime_error("no");
    return 1;
}
}  // namespace shop

int main() {
    int returned = 0, thrown = 0;
    for (int round = 0; round < 300; round++) {
        try {
            returned += shop::risky(round);
        } catch (const std::exception &) {
            thrown++;
        }
    }
    std::printf("%d %d\n", returned, thrown);
}
