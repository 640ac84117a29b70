// Times calls into CUDA and NCCL. samplers/probes/functions.py makes the cookies.

#define FUNCTION(cookie) ((cookie) & 0xFF)
#define GROUP(cookie) ((cookie) >> 8 & 7)
#define SIZE_ARGUMENT(cookie) ((cookie) >> 12 & 15)
#define HEIGHT_ARGUMENT(cookie) ((cookie) >> 16 & 15)
#define KIND_ARGUMENT(cookie) ((cookie) >> 20 & 15)
#define DIRECTION(cookie) ((cookie) >> 24 & 7)
#define ALLOCATES (1 << 27)
#define FREES (1 << 28)
#define IS_NCCL (1 << 29)

#define BUCKETS 44
#define FRAMES 8
#define LEAST_SLOW_NS 1000000
#define TIMES_USUAL 4
#define EVENT_EVERY_NS 100000000ULL
#define EVENTS_IN_A_ROW 10
#define NCCL_IN_PROGRESS 7

// Since when each group of functions has been probed without a break, or 0 while it is not.
struct gates { u64 open_since[8]; };
BPF_HASH(gates, u32, struct gates, 4096);

// The outermost call that a thread is in. `began` is 0 between calls.
struct call {
    u64 began;
    u32 cookie, direction;
    u64 stack, bytes, first_argument;
    // Apart, so that slow calls cannot crowd out a failed one.
    u64 slow_spent_until, failed_spent_until;
    struct lost_time lost;
};
BPF_HASH(calls, u64, struct call, 2048);

// Only its own thread writes a total, and nobody resets it, so no call is lost to a race.
struct total_key { u64 pid_tid; u32 function, direction; };
struct total {
    u64 count, failed, total_ns, bytes;
    u64 max_ns, max_round, usual_ns;
    u32 histogram[BUCKETS];
};
BPF_HASH(totals, struct total_key, struct total, 4096);
BPF_ARRAY(empty_total, struct total, 1);
// The reader counts its rounds here, and each has a maximum of its own.
BPF_ARRAY(rounds, u64, 1);

struct address { u64 pid, address; };
BPF_TABLE("lru_hash", struct address, u64, allocations, 65536);

struct slow_call {
    u64 pid_tid, ended, duration_ns, bytes;
    u32 function;
    s32 result;
    struct lost_time lost;
    u64 frames[FRAMES];
};
BPF_RINGBUF_OUTPUT(slow_calls, 32);

static __always_inline u64 open_since(u32 pid, u32 cookie) {
    struct gates *of_process = gates.lookup(&pid);
    return of_process ? of_process->open_since[GROUP(cookie)] : 0;
}

static __always_inline struct total *total_of(u64 pid_tid, u32 cookie, u32 direction) {
    struct total_key key = {pid_tid, FUNCTION(cookie), direction};
    struct total *total = totals.lookup(&key);
    if (total)
        return total;
    u32 first = 0;
    struct total *empty = empty_total.lookup(&first);
    if (!empty || totals.insert(&key, empty))
        drop(DROPPED_CALLS);
    return totals.lookup(&key);
}

static __always_inline struct call *call_of(u64 pid_tid) {
    struct call *call = calls.lookup(&pid_tid);
    if (call)
        return call;
    struct call fresh = {};
    if (calls.insert(&pid_tid, &fresh))
        drop(DROPPED_CALLS);
    return calls.lookup(&pid_tid);
}

static __always_inline u64 bytes_of(struct pt_regs *ctx, u32 cookie) {
    u64 bytes = SIZE_ARGUMENT(cookie) ? argument(ctx, SIZE_ARGUMENT(cookie)) : 0;
    return HEIGHT_ARGUMENT(cookie) ? bytes * argument(ctx, HEIGHT_ARGUMENT(cookie)) : bytes;
}

static __always_inline u32 direction_of(struct pt_regs *ctx, u32 cookie) {
    if (!KIND_ARGUMENT(cookie))
        return DIRECTION(cookie);
    u32 kind = argument(ctx, KIND_ARGUMENT(cookie));
    return kind < 4 ? kind + 1 : 0;  // cudaMemcpyDefault names none
}

int on_call(struct pt_regs *ctx) {
    u64 pid_tid = visible_pid_tid(), stack = ctx->sp;
    u32 cookie = probe_cookie(ctx);
    struct call *call = open_since(pid_tid >> 32, cookie) ? call_of(pid_tid) : NULL;
    if (!call)
        return 0;
    // The runtime calls or jumps into the driver. But a call's return is missed if its gate shut.
    u64 outer_since = call->began ? open_since(pid_tid >> 32, call->cookie) : 0;
    bool is_jump = stack == call->stack && FUNCTION(cookie) != FUNCTION(call->cookie);
    if (outer_since && outer_since <= call->began && (stack < call->stack || is_jump))
        return 0;
    call->began = 0;
    call->cookie = cookie;
    call->stack = stack;
    call->first_argument = argument(ctx, 1);
    call->bytes = bytes_of(ctx, cookie);
    call->direction = direction_of(ctx, cookie);
    read_lost_time(&call->lost);
    call->began = bpf_ktime_get_ns();
    return 0;
}

// For a process that a return probe might kill.
int on_untimed_call(struct pt_regs *ctx) {
    u64 pid_tid = visible_pid_tid();
    u32 cookie = probe_cookie(ctx);
    if (!open_since(pid_tid >> 32, cookie) || !call_of(pid_tid))
        return 0;
    struct total *total = total_of(pid_tid, cookie, direction_of(ctx, cookie));
    if (total)
        total->count++;
    return 0;
}

static __always_inline u64 bytes_moved(struct call *call, u32 pid) {
    struct address key = {pid, call->first_argument};
    u64 bytes = call->bytes;
    if (call->cookie & ALLOCATES) {
        key.address = user_u64(call->first_argument);
        allocations.update(&key, &bytes);
    } else if (call->cookie & FREES) {
        u64 *size = allocations.lookup(&key);
        bytes = size ? *size : 0;
        allocations.delete(&key);
    }
    return bytes;
}

static __always_inline void report(struct pt_regs *ctx, u64 *spent_until, struct slow_call *slow) {
    u64 now = slow->ended, spent = *spent_until > now ? *spent_until : now;
    if (spent >= now + EVENTS_IN_A_ROW * EVENT_EVERY_NS)
        return;  // the totals have it
    *spent_until = spent + EVENT_EVERY_NS;
    bpf_get_stack(ctx, slow->frames, sizeof(slow->frames), BPF_F_USER_STACK);
    if (slow_calls.ringbuf_output(slow, sizeof(*slow), BPF_RB_NO_WAKEUP))
        drop(DROPPED_SLOW_CALLS);
}

int on_return(struct pt_regs *ctx) {
    u64 now = bpf_ktime_get_ns(), pid_tid = visible_pid_tid();
    u32 function = FUNCTION((u32)probe_cookie(ctx)), first = 0;
    s32 result = ctx->ax;
    struct call *call = calls.lookup(&pid_tid);
    if (!call || !call->began || function != FUNCTION(call->cookie) || ctx->sp <= call->stack)
        return 0;
    u64 began = call->began, duration = now - began, since = open_since(pid_tid >> 32, call->cookie);
    call->began = 0;
    if (!since || since > began)
        return 0;
    struct total *total = total_of(pid_tid, call->cookie, call->direction);
    u64 *round = rounds.lookup(&first);
    if (!total || !round)
        return 0;
    bool has_failed = result && !(call->cookie & IS_NCCL && result == NCCL_IN_PROGRESS);
    u64 bucket = duration ? bpf_log2l(duration) - 1 : 0, usual = total->usual_ns;
    if (bucket > BUCKETS - 1)
        bucket = BUCKETS - 1;
    total->histogram[bucket]++;
    total->total_ns += duration;
    total->failed += has_failed;
    total->bytes += has_failed ? 0 : bytes_moved(call, pid_tid >> 32);
    if (duration > total->max_ns || total->max_round != *round) {
        total->max_ns = duration;
        total->max_round = *round;
    }
    total->usual_ns = usual ? usual - usual / 32 + duration / 32 : duration;
    total->count++;
    if (duration < LEAST_SLOW_NS && !has_failed)
        return 0;

    struct slow_call slow = {pid_tid, now, duration, call->bytes, function, result};
    u64 lost_ns = 0;
    read_lost_time(&slow.lost);
#pragma unroll
    for (int kind = 0; kind < TIMED_KINDS; kind++)
        lost_ns += slow.lost.ns[kind] -= call->lost.ns[kind];
    if (has_failed)
        report(ctx, &call->failed_spent_until, &slow);
    else if (duration >= TIMES_USUAL * usual || 4 * lost_ns >= duration)
        report(ctx, &call->slow_spent_until, &slow);
    return 0;
}
