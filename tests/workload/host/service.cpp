// A service with a pool of threads, each of which handles a request now and then.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <map>
#include <random>
#include <regex>
#include <sstream>
#include <thread>
#include <vector>

static size_t handle_request(std::mt19937 &random)
{
	static const std::regex word("[0-9]+:[a-f]");
	std::map<std::string, double> prices;
	for (int item = 0; item < 700; item++)
		prices[std::to_string(random())] = item / 3.0;
	std::ostringstream page;
	for (const auto &[name, price] : prices)
		page << name << ":a " << price << "\n";
	std::string text = page.str();
	size_t words = std::distance(std::sregex_iterator(text.begin(), text.end(), word), {});
	std::sort(text.begin(), text.end());
	return words + text[0];
}

int main()
{
	for (int worker = 0; worker < 16; worker++)
		std::thread([] {
			for (std::mt19937 random(std::random_device{}()); handle_request(random) > 0;)
				std::this_thread::sleep_for(std::chrono::milliseconds(random() % 16000));
		}).detach();
	std::getchar();
}
