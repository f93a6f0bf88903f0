/*
 * Each pause for garbage collection, with its kind, its cause and the heap before and after.
 */
#pragma D tool java/gc-pauses
#pragma D option quiet

inline int is_heap[string pool] = index(pool, "Code") != 0 && pool != "Metaspace" && pool != "Compressed Class Space";

/* The JVM reports a collection under the name of the part that runs it. */
inline string kind[string manager] =
    manager == "Copy" || manager == "PS Scavenge" || manager == "G1 Young Generation" ? "Young" :
    manager == "MarkSweepCompact" || manager == "PS MarkSweep" || manager == "G1 Old Generation" ? "Full" :
    manager == "ZGC Minor Cycles" ? "Minor cycle" :
    manager == "ZGC Major Cycles" ? "Major cycle" :
    index(manager, "Cycles") >= 0 ? "Cycle" : manager;

/* Any other pause is known by its operation, such as ZMarkStart or "Shenandoah Init Marking". */
inline string phase[string operation] =
    index(operation, "Shenandoah ") == 0 ? substr(operation, 11) :
    index(operation, "Shenandoah") == 0 ? substr(operation, 10) :
    index(operation, "G1Pause") == 0 ? substr(operation, 7) :
    index(operation, "Z") == 0 || index(operation, "X") == 0 ? substr(operation, 1) : operation;

/* A manager has its name after its table of functions, ten pools and their count. */
inline uintptr_t manager_name[uintptr_t manager] = *(uintptr_t *)(manager + 96);

inline string megabytes[int64_t bytes] = bytes < 0 ? "-" : lltostr(bytes >> 20);

self char *cause_name[int];
self int64_t start, before, after, summed;
self int has_pools, cause;
self string operation, step;
this string manager;

BEGIN
{
    printf("%-20s  %-31s %-29s %9s %9s %9s\n", "TIME", "KIND", "CAUSE", "BEFORE_MB", "AFTER_MB", "PAUSE_US");
}

/*
 * No probe of the JVM tells the cause, so it is taken from two of its functions. The numbers of the causes differ between
 * versions, but a thread looks up the name of one before it collects.
 */
#pragma D optional
pid*:libjvm.so:GCCause::to_string:entry
{
    self->asked = (int)arg0;
}

#pragma D optional
pid*:libjvm.so:GCCause::to_string:return
{
    self->cause_name[self->asked] = (char *)arg1;
}

#pragma D optional
pid*:libjvm.so:GCTracer::report_gc_start:entry
{
    self->cause = (int)arg1;
    self->has_cause = 1;
}

/* JDK 17 gives both of these pauses one operation. */
#pragma D optional
pid*:libjvm.so:G1ConcurrentMark::remark:entry,
pid*:libjvm.so:G1ConcurrentMark::cleanup:entry
{
    self->step = index(probefunc, "remark") >= 0 ? "Remark" : "Cleanup";
}

/*
 * A JVM that was built without probes tells nothing of its pools. There a collection is over once its manager has been
 * told so and its tracer has had a summary of the heap after it, which happens in either order. A summary has the bytes in use
 * after its table of functions and three addresses.
 */
#pragma D optional
pid*:libjvm.so:GCMemoryManager::gc_begin:entry
/(char)arg2 && !self->has_pools/
{
    self->began = timestamp;
    self->manager = arg0;
    self->is_managed = self->is_traced = 0;
}

#pragma D optional
pid*:libjvm.so:GCTracer::report_gc_heap_summary:entry
/!self->has_pools/
{
    self->is_traced = (int)arg1 != 0;
    if (!self->is_traced)
        self->before = *(int64_t *)(arg2 + 32);
    else
        self->after = *(int64_t *)(arg2 + 32);
}

#pragma D optional
pid*:libjvm.so:GCMemoryManager::gc_end:entry
/arg0 == self->manager && !self->has_pools/
{
    self->is_managed = 1;
    /* The Serial collector tells its tracer nothing of a young collection that it gives up at once. */
    if (!self->is_traced && copyinstr(manager_name[arg0]) == "Copy") {
        self->is_traced = 1;
        self->before = self->after = -1;
        self->cause = (int)arg5;
        self->has_cause = 1;
    }
}

#pragma D optional
pid*:libjvm.so:GCMemoryManager::gc_end:entry,
pid*:libjvm.so:GCTracer::report_gc_heap_summary:entry
{
    this->is_over = self->began && !self->has_pools && self->is_managed && self->is_traced;
    this->manager = this->is_over ? copyinstr(manager_name[self->manager]) : "";
}

/*
 * G1 counts neither in its pools nor in its summary the regions that threads are still filling. It retires those as it
 * begins to collect.
 */
#pragma D optional
pid*:libjvm.so:GCTracer::report_gc_heap_summary:entry
/(int)arg1 == 0/
{
    self->summed = *(int64_t *)(arg2 + 32);
    self->is_summed = 1;
}

#pragma D optional
pid*:libjvm.so:G1CollectedHeap::retire_mutator_alloc_region:entry
/self->is_summed/
{
    self->summed += arg2;
}

/* These two probes fire once for each memory pool. The pools of the heap come last. */
#pragma D optional
hotspot:::mem-pool-gc-begin
/!is_heap[args->pool]/
{
    self->has_pools = 1;
    self->began = timestamp;
    self->before = 0;
    self->after = 0;
}

#pragma D optional
hotspot:::mem-pool-gc-begin
/self->began && is_heap[args->pool]/
{
    self->before += args->used;
    self->last_pool = arg2;
}

#pragma D optional
hotspot:::mem-pool-gc-end
/self->began && is_heap[args->pool]/
{
    self->after += args->used;
}

#pragma D optional
hotspot:::mem-pool-gc-end
{
    this->is_over = self->began && arg2 == self->last_pool;
    this->manager = args->manager;
}

/* The application runs during a cycle, whose pauses have lines of their own. */
#pragma D optional
hotspot:::mem-pool-gc-end,
pid*:libjvm.so:GCMemoryManager::gc_end:entry,
pid*:libjvm.so:GCTracer::report_gc_heap_summary:entry
/this->is_over/
{
    this->is_step = this->manager == "G1 Concurrent GC";
    if (self->is_summed && index(this->manager, "G1") == 0 && !this->is_step)
        self->before = self->summed;
    this->cause = self->has_cause && !this->is_step ? self->cause_name[self->cause] : NULL;
    printf("%-20Y  %-31s %-29s %9s %9s %9s\n", walltimestamp,
        this->is_step ? phase[self->operation] : kind[this->manager],
        this->cause ? copyinstr(this->cause) : "-", megabytes[self->before], megabytes[self->after],
        index(this->manager, "Cycles") >= 0 ? "-" : lltostr((timestamp - self->began) / 1000));
    self->began = 0;
    self->is_summed = 0;
    self->is_shown = 1;
}

/* The VM thread runs every pause, inside an operation. */
hotspot:::vmops-begin
/args->mode == 0/
{
    self->operation = args->operation;
}

/* A young collection that fails goes on to a full one, and the application stays stopped from the first to the last. */
hotspot:::gc-begin
/!self->start/
{
    self->start = timestamp;
}

hotspot:::gc-end
/self->start/
{
    self->end = timestamp;
}

hotspot:::vmops-end
/self->end/
{
    this->us = (self->end - self->start) / 1000;
    if (!self->is_shown)
        printf("%-20Y  %-31s %-29s %9s %9s %9d\n", walltimestamp,
            self->step != "" ? self->step : phase[args->operation], "-", "-", "-", this->us);
    @pauses["pause (us)"] = quantize(this->us);
    self->start = 0;
    self->end = 0;
    self->is_shown = 0;
    self->step = "";
}
