// What the host costs each watched thread: CPU waits, reclaim, I/O waits and retransmits.

enum { RUN_QUEUE, THROTTLED, RECLAIM, BLOCK_IO, TIMED_KINDS, PAGE_ALLOC = 4, TCP_RETRANSMIT };
// A wake-up on an idle machine takes up to about this long.
#define LEAST_WAIT_NS 100000
#define PAGES_AT_A_TIME 256
// A wait that begins later than this after a request may be for anything, such as NFS.
#define DEVICE_BLAMED_FOR_NS 1000000000

struct name { char text[16]; };
// Running totals, which a delay joins before its thread runs again. No two count the same time.
struct lost_time { u64 ns[TIMED_KINDS]; };

struct thread {
    u64 pid_tid;
    u64 waiting_since;
    u64 reclaiming_since;
    u32 waiting_kind;
    u32 pages;
    u64 device_used_at;
    struct name device;
    struct lost_time lost;
};
BPF_HASH(threads, u32, struct thread, 32768);  // by the kernel's own thread id

// The name is part of the key: disks have no pid, and a process changes its name at exec.
struct delay_key { u64 pid_tid; u32 kind; u32 blamed_pid; struct name blamed; };
struct delay { u64 count, total_ns, max_ns; };
BPF_HASH(delays, struct delay_key, struct delay, 4096);

// The last task that kept this CPU for long. The one that ran last may only have passed through.
struct cpu { u64 switched_at, held_until; u32 holder_pid; struct name holder; };
BPF_PERCPU_ARRAY(cpus, struct cpu, 1);

BPF_TABLE("lru_hash", u64, u64, socket_users, 16384);

static __always_inline struct thread *thread_of(u64 task) {
    u32 tid = kernel_u32(task + OFFSET__task_struct__pid);
    return threads.lookup(&tid);
}

static __always_inline struct thread *this_thread(void) {
    u32 tid = bpf_get_current_pid_tgid();
    struct thread *known = threads.lookup(&tid);
    if (known)
        return known;
    struct thread fresh = {.pid_tid = visible_pid_tid()};
    // An exiting thread has been forgotten already, and is switched out once more.
    u32 is_exiting = 4 & kernel_u32(bpf_get_current_task() + OFFSET__task_struct__flags);
    if (!watch_flags(fresh.pid_tid >> 32) || is_exiting)
        return NULL;
    if (threads.insert(&tid, &fresh))
        drop(DROPPED_DELAYS);
    return threads.lookup(&tid);
}

static __always_inline void read_lost_time(struct lost_time *into) {
    u32 tid = bpf_get_current_pid_tgid();
    struct lost_time none = {};
    struct thread *thread = threads.lookup(&tid);
    if (thread)
        *into = thread->lost;
    else
        *into = none;
}

static __always_inline void add_delay(struct delay_key key, u64 count, u64 ns) {
    struct delay fresh = {};
    delays.insert(&key, &fresh);
    struct delay *sum = delays.lookup(&key);
    if (!sum)
        return drop(DROPPED_DELAYS);
    sum->count += count;
    sum->total_ns += ns;
    if (ns > sum->max_ns)
        sum->max_ns = ns;
}

static __always_inline u32 cpu_wait_kind(u64 task) {
#if defined(OFFSET__task_struct__se__cfs_rq) && defined(OFFSET__cfs_rq__throttle_count)
    u64 queue = kernel_u64(task + OFFSET__task_struct__se__cfs_rq);
    if (kernel_u32(queue + OFFSET__cfs_rq__throttle_count))
        return THROTTLED;
#endif
    return RUN_QUEUE;
}

static __always_inline void end_wait(struct thread *thread, u64 now, struct cpu *cpu) {
    u64 since = thread->waiting_since;
    struct delay_key key = {thread->pid_tid, thread->waiting_kind, 0};
    thread->waiting_since = 0;
    if (!since || now < since + (key.kind == BLOCK_IO ? 0 : LEAST_WAIT_NS))
        return;
    if (key.kind == BLOCK_IO) {
        if (since < thread->device_used_at + DEVICE_BLAMED_FOR_NS)
            key.blamed = thread->device;
        thread->lost.ns[BLOCK_IO] += now - since;
    } else if (key.kind == THROTTLED) {
        thread->lost.ns[THROTTLED] += now - since;
    } else {
        thread->lost.ns[RUN_QUEUE] += now - since;
        if (cpu && cpu->holder_pid && cpu->held_until > since) {
            key.blamed_pid = cpu->holder_pid;
            key.blamed = cpu->holder;
        }
    }
    if (thread->reclaiming_since)
        thread->reclaiming_since += now - since;
    add_delay(key, 1, now - since);
}

int tp_sched_switch(struct bpf_raw_tracepoint_args *ctx) {
    u64 is_preempted = ctx->args[0], prev = ctx->args[1], next = ctx->args[2];
    u64 now = bpf_ktime_get_ns();
    u32 first = 0;
    struct cpu *cpu = cpus.lookup(&first);
    if (!cpu)
        return 0;
    if (now - cpu->switched_at >= LEAST_WAIT_NS) {
        u64 leader = kernel_u64(prev + OFFSET__task_struct__group_leader);
        cpu->held_until = now;
        cpu->holder_pid = visible_pid(prev);
        bpf_probe_read_kernel(&cpu->holder, 16, (void *)(leader + OFFSET__task_struct__comm));
    }
    cpu->switched_at = now;

    struct thread *leaving = this_thread();
    if (leaving) {
        u64 iowait = BIT__task_struct__in_iowait;
        leaving->waiting_since = now;
        if ((u8)is_preempted || !kernel_u32(prev + OFFSET__task_struct____state))
            leaving->waiting_kind = cpu_wait_kind(prev);
        else if (kernel_u32(prev + iowait / 8) >> iowait % 8 & 1)
            leaving->waiting_kind = BLOCK_IO;
        else
            leaving->waiting_since = 0;
    }
    struct thread *arriving = thread_of(next);
    if (arriving)
        end_wait(arriving, now, cpu);
    return 0;
}

int tp_sched_wakeup(struct bpf_raw_tracepoint_args *ctx) {
    u64 task = ctx->args[0];
    struct thread *thread = thread_of(task);
    // A task that was preempted on its way to sleep is woken while it waits for a CPU already.
    if (!thread || (thread->waiting_since && thread->waiting_kind != BLOCK_IO))
        return 0;
    u64 now = bpf_ktime_get_ns();
    end_wait(thread, now, NULL);
    thread->waiting_since = now;
    thread->waiting_kind = cpu_wait_kind(task);
    return 0;
}

static __always_inline int begin_reclaim(void) {
    struct thread *thread = this_thread();
    if (thread)
        thread->reclaiming_since = bpf_ktime_get_ns();
    return 0;
}

static __always_inline int end_reclaim(void) {
    struct thread *thread = this_thread();
    if (!thread || !thread->reclaiming_since)
        return 0;
    u64 now = bpf_ktime_get_ns(), since = thread->reclaiming_since;
    struct delay_key key = {thread->pid_tid, RECLAIM, 0};
    thread->reclaiming_since = 0;
    if (now > since) {
        thread->lost.ns[RECLAIM] += now - since;
        add_delay(key, 1, now - since);
    }
    return 0;
}

int tp_mm_vmscan_direct_reclaim_begin(void *ctx) { return begin_reclaim(); }
int tp_mm_vmscan_direct_reclaim_end(void *ctx) { return end_reclaim(); }
int tp_mm_vmscan_memcg_reclaim_begin(void *ctx) { return begin_reclaim(); }
int tp_mm_vmscan_memcg_reclaim_end(void *ctx) { return end_reclaim(); }

int tp_mm_page_alloc(struct bpf_raw_tracepoint_args *ctx) {
    u32 tid = bpf_get_current_pid_tgid(), order = ctx->args[1];
    struct thread *thread = threads.lookup(&tid);
    if (thread && (thread->pages += 1 << (order & 31)) >= PAGES_AT_A_TIME) {
        struct delay_key key = {thread->pid_tid, PAGE_ALLOC, 0};
        add_delay(key, thread->pages, 0);
        thread->pages = 0;
    }
    return 0;
}

#if defined(ARG__block_bio_queue__bio) && defined(OFFSET__bio__bi_bdev)
int tp_block_bio_queue(struct bpf_raw_tracepoint_args *ctx) {
    u64 bio = ctx->args[ARG__block_bio_queue__bio];
    struct thread *thread = this_thread();
    if (thread) {
        u64 disk = kernel_u64(kernel_u64(bio + OFFSET__bio__bi_bdev) + OFFSET__block_device__bd_disk);
        bpf_probe_read_kernel(&thread->device, 16, (void *)(disk + OFFSET__gendisk__disk_name));
        thread->device_used_at = bpf_ktime_get_ns();
    }
    return 0;
}
#endif

// A retransmit runs outside its socket's owner, so whoever last used the socket is noted.
static __always_inline int use_socket(u64 socket) {
    struct thread *thread = this_thread();
    if (!thread)
        return 0;
    u64 pid_tid = thread->pid_tid, *user = socket_users.lookup(&socket);
    if (!user || *user != pid_tid)
        socket_users.update(&socket, &pid_tid);
    return 0;
}

int tp_tcp_rcv_space_adjust(struct bpf_raw_tracepoint_args *ctx) { return use_socket(ctx->args[0]); }

#ifdef ARGS__sock_send_length
int tp_sock_send_length(struct bpf_raw_tracepoint_args *ctx) {
    u64 socket = ctx->args[0];
    // Only TCP's sockets are forgotten again, and another kind's address may become one's.
    if ((kernel_u32(socket + OFFSET__sock__sk_protocol) & 0xFFFF) != ENUM__IPPROTO_TCP)
        return 0;
    return use_socket(socket);
}
#endif

int tp_inet_sock_set_state(struct bpf_raw_tracepoint_args *ctx) {
    u64 socket = ctx->args[0];
    u32 state = ctx->args[2];
    if (state == ENUM__TCP_CLOSE)
        socket_users.delete(&socket);
    return state == ENUM__TCP_SYN_SENT ? use_socket(socket) : 0;
}

int tp_tcp_destroy_sock(struct bpf_raw_tracepoint_args *ctx) {
    u64 socket = ctx->args[0];
    socket_users.delete(&socket);
    return 0;
}

int tp_tcp_retransmit_skb(struct bpf_raw_tracepoint_args *ctx) {
    u64 socket = ctx->args[0], *user = socket_users.lookup(&socket);
    if (user) {
        struct delay_key key = {*user, TCP_RETRANSMIT, 0};
        add_delay(key, 1, 0);
    }
    return 0;
}
