#include <algorithm>
#include <ctime>
#include <map>
#include <string>
#include <thread>
#include <vector>

namespace shop {
struct Index {
    std::map<std::string, std::vector<int>> entries;

    __attribute__((noinline)) void fill(int count)
    {
        for (int number = 0; number < count; number++)
            entries[std::to_string(number % 997)].push_back(number * 7919 % 10007);
        for (auto &entry : entries)
            std::sort(entry.second.begin(), entry.second.end());
    }
};
}

int main()
{
    std::thread([] {
        while (std::clock() < 5 * CLOCKS_PER_SEC)
            shop::Index().fill(100000);
    }).join();
}
