// A step is a typed piece of work for the device. It is data, so that a pass over a graph's steps can read and amend
// it.

#pragma once

#include <memory>

namespace ssd::graph {

struct Resources {
    void * scratch; // all steps share it, so it lasts only until the next
    // N_TICKET counters from which a launch's blocks can draw numbers in the order in which they come. Between launches
    // each is 0.
    unsigned * ticket;
    int ordinal; // -1 on the CPU
    void * stream;
    int thread, n_thread;  // on the CPU each thread runs a step, and all finish it before the next begins
    void * kept = nullptr; // on a GPU, a part of scratch that only the steps of one op use
};

class Step {
  public:
    // `Work` has a problem, its plan, and `void run(const Resources &) const`.
    template <class Work>
    Step(int position, Work work) : position(position), held(std::make_shared<Held<Work>>(std::move(work))) {}

    void run(const Resources & resources) const { held->run(resources); }

    // NULL if it is another kind of work.
    template <class Work> Work * as() const {
        return typeid(*held) == typeid(Held<Work>) ? &static_cast<Held<Work> &>(*held).work : nullptr;
    }

    int position; // it runs where this node would have

  private:
    struct Any {
        virtual ~Any() = default;
        virtual void run(const Resources &) const = 0;
    };

    template <class Work> struct Held : Any {
        explicit Held(Work work) : work(std::move(work)) {}
        void run(const Resources & resources) const override { work.run(resources); }

        Work work;
    };

    std::shared_ptr<Any> held;
};

} // namespace ssd::graph
