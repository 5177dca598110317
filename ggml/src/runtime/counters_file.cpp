#include "runtime/counters_file.h"

#include "runtime/arithmetic.h"
#include "runtime/counters.h"
#include "runtime/log.h"
#include "runtime/settings.h"

#include <csignal>
#include <cstdio>
#include <fcntl.h>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string_view>
#include <sys/file.h>
#include <sys/stat.h>
#include <system_error>
#include <unistd.h>

namespace ssd::counters {
namespace {

template <class T> T checked(T result) {
    if (result < 0) {
        throw std::system_error(errno, std::generic_category());
    }
    return result;
}

void refuse_if(bool is_foreign) {
    if (is_foreign) {
        throw std::runtime_error("it holds something other than counters, so it is left as it is");
    }
}

class File {
  public:
    File(const std::string & path, int flags) : number(checked(::open(path.c_str(), flags | O_CLOEXEC, 0666))) {}
    File(const File &) = delete;
    ~File() { close(number); }

    const int number;
};

void write_all(int descriptor, const std::string & text) {
    for (size_t done = 0; done < text.size();) {
        done += checked(write(descriptor, text.data() + done, text.size() - done));
    }
}

// The descriptor that `path` stands for, or -1. What that has been given already must not be replaced.
int own_descriptor(const std::string & path) {
    int descriptor = -1;
    if (std::sscanf(path.c_str(), "/dev/fd/%d", &descriptor) == 1 ||
        std::sscanf(path.c_str(), "/proc/self/fd/%d", &descriptor) == 1) {
        return descriptor;
    }
    for (const int stream : {STDERR_FILENO, STDOUT_FILENO}) {
        if (struct stat opened, named; fstat(stream, &opened) == 0 && stat(path.c_str(), &named) == 0 &&
                                       opened.st_dev == named.st_dev && opened.st_ino == named.st_ino) {
            return stream;
        }
    }
    return -1;
}

// A pipe with no reader must neither hold the process up nor end it.
void append_line(const std::string & path) {
    sigset_t broken_pipe;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);
    const std::string line = read().json() + "\n";
    const int descriptor = own_descriptor(path);
    write_all(descriptor >= 0 ? descriptor : File(path, O_WRONLY | O_APPEND | O_NONBLOCK).number, line);
}

// A process shows that it is using the file by a shared lock on its first byte, and writes it under flock.
class SharedFile {
  public:
    explicit SharedFile(const std::string & path) : path(path) { open(); }

    void save(bool is_last) {
        const std::lock_guard guard(mutex);
        if (struct stat status; fstat(file->number, &status) == 0 && status.st_nlink == 0) {
            open(); // it has been deleted
        }
        const Lock lock(file->number);
        Totals now = read(), sum = Totals::from_json(stored_line()).value_or(saved);
        sum.add(now, saved);
        store(sum, is_last);
        saved = std::move(now);
    }

  private:
    static constexpr int MOST_BYTES = 1 << 16, PAGE_BYTES = 4096;
    static constexpr std::string_view OPENING = "{\"taken\":";

    struct Lock {
        explicit Lock(int descriptor) : descriptor(descriptor) { flock(descriptor, LOCK_EX); }
        ~Lock() { flock(descriptor, LOCK_UN); }

        const int descriptor;
    };

    std::string start(size_t most_bytes) const {
        std::string text(most_bytes, ' ');
        text.resize(checked(pread(file->number, text.data(), text.size(), 0)));
        return text;
    }

    // Throws unless the file is empty or has one line of counters, which may be another version's.
    std::string stored_line() const {
        const std::string text = start(MOST_BYTES + 1), line = text.substr(0, text.find('\n'));
        const bool is_counters = line.rfind(OPENING, 0) == 0 && line.find("\"scratch_bytes\"") != line.npos &&
                                 text.size() <= MOST_BYTES && text.find_first_not_of(" \r\n", line.size()) == text.npos;
        refuse_if(!text.empty() && !is_counters);
        return line;
    }

    void open() {
        file = std::make_unique<File>(path, O_RDWR | O_CREAT);
        saved = {};
        const std::string first = start(OPENING.size());
        refuse_if(!first.empty() && first != OPENING); // before the lock, which its owner may hold for good
        const Lock lock(file->number);
        stored_line();
        struct flock other{F_WRLCK, SEEK_SET, 0, 1, 0}, own{F_RDLCK, SEEK_SET, 0, 1, 0};
        if (fcntl(file->number, F_OFD_GETLK, &other) != 0 || other.l_type == F_UNLCK) {
            store({}, false);
        }
        fcntl(file->number, F_OFD_SETLK, &own);
    }

    // One write covers all that was there, with spaces to fill its last page. So a reader meets no old tail and no
    // missing end, even if the process is killed. Emptying the file first would also wait for the disk on ext4.
    void store(const Totals & totals, bool is_last) const {
        std::string text = totals.json() + "\n";
        const int64_t length = text.size(), padded = round_up(length, PAGE_BYTES);
        text.resize(greater<int64_t>(padded, lesser<int64_t>(checked(lseek(file->number, 0, SEEK_END)), MOST_BYTES)),
                    ' ');
        checked(lseek(file->number, 0, SEEK_SET));
        write_all(file->number, text);
        checked(ftruncate(file->number, is_last ? length : padded));
    }

    std::mutex mutex;
    const std::string path;
    std::unique_ptr<File> file;
    Totals saved; // this process's part of the file
};

SharedFile * shared_file;

template <class Work> void or_warn(Work work) noexcept try { work(); } catch (const std::exception & error) {
    warn("cannot write GGML_SSD_STATS=%s: %s", settings().stats_file.c_str(), error.what());
}

} // namespace

void open_file() {
    static std::once_flag once;
    const std::string & path = settings().stats_file;
    std::call_once(once, [&] {
        or_warn([&] {
            if (path.empty()) {
                return;
            }
            if (struct stat status{};
                own_descriptor(path) >= 0 || (stat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode))) {
                refuse_if(S_ISBLK(status.st_mode));
                std::atexit([] { or_warn([] { append_line(settings().stats_file); }); });
            } else {
                shared_file = new SharedFile(path);
                std::atexit([] { or_warn([] { shared_file->save(true); }); });
            }
        });
    });
}

void save_early() {
    if (shared_file) {
        or_warn([] { shared_file->save(false); });
    }
}

} // namespace ssd::counters
