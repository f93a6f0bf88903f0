/*
 * What has been allocated since tracing began and not freed, by stack.
 */
#pragma D tool native/leaks
#pragma D option quiet

/*
 * The names are matched in every module, so jemalloc, tcmalloc and mimalloc serve as well as the C library. `_Znwm` and
 * `_Znam` are C++'s `new`, and `_ZdlPv` and `_ZdaPv` its `delete`. They call one another, so only the outermost call
 * counts, which is known by its stack pointer.
 */
self uint64_t sp, size, out, old, old_size;
this uint64_t size, out, old, block;
uint64_t sizes[pid_t, uint64_t];

/* This never runs. It declares an array of stacks, whose type has no name. */
BEGIN /0/ { stacks[pid, this->block] = ustack(12); }

#pragma D optional
pid$target::malloc:entry, pid$target::valloc:entry, pid$target::mallocx:entry,
pid$target::_Znwm*:entry, pid$target::_Znam*:entry
{
    this->size = arg0;
}

#pragma D optional
pid$target::calloc:entry { this->size = arg0 * arg1; }
#pragma D optional
pid$target::realloc:entry, pid$target::rallocx:entry { this->old = arg0; this->size = arg1; }
#pragma D optional
pid$target::memalign:entry, pid$target::aligned_alloc:entry { this->size = arg1; }
#pragma D optional
pid$target::posix_memalign:entry { this->out = arg0; this->size = arg2; }

#pragma D optional
pid$target::malloc:entry, pid$target::valloc:entry, pid$target::mallocx:entry,
pid$target::_Znwm*:entry, pid$target::_Znam*:entry, pid$target::calloc:entry,
pid$target::realloc:entry, pid$target::rallocx:entry, pid$target::memalign:entry,
pid$target::aligned_alloc:entry, pid$target::posix_memalign:entry
/!self->sp || uregs[R_SP] > self->sp/
{
    self->sp = uregs[R_SP];
    self->size = this->size;
    self->out = this->out;
    self->where = ustack(12);

    /* Another thread may be given the old block before this call returns. */
    self->old = this->old;
    self->old_size = this->old ? sizes[pid, this->old] : 0;
    if (self->old_size) {
        self->old_where = stacks[pid, this->old];
        this->block = this->old;
    }
}

#pragma D optional
pid$target::free:entry, pid$target::sdallocx:entry, pid$target::dallocx:entry,
pid$target::_ZdlPv*:entry, pid$target::_ZdaPv*:entry
{
    this->block = arg0;
}

#pragma D optional
pid$target::free:entry, pid$target::sdallocx:entry, pid$target::dallocx:entry,
pid$target::_ZdlPv*:entry, pid$target::_ZdaPv*:entry, pid$target::realloc:entry,
pid$target::rallocx:entry
/this->block && (this->size = sizes[pid, this->block])/
{
    @bytes[stacks[pid, this->block]] = sum(-this->size);
    @blocks[stacks[pid, this->block]] = sum(-1);
    sizes[pid, this->block] = 0;
    stacks[pid, this->block] = 0;
}

#pragma D optional
pid$target::malloc:return, pid$target::valloc:return, pid$target::mallocx:return,
pid$target::_Znwm*:return, pid$target::_Znam*:return, pid$target::calloc:return,
pid$target::realloc:return, pid$target::rallocx:return, pid$target::memalign:return,
pid$target::aligned_alloc:return, pid$target::posix_memalign:return
/self->sp == uregs[R_SP]/
{
    self->sp = 0;
    this->block = !self->out ? arg1 : (int)arg1 == 0 ? *(uint64_t *)copyin(self->out, 8) : NULL;
    if (this->block == NULL && self->size) {
        /* The call has failed, so the old block stays. */
        this->block = self->old;
        self->size = self->old_size;
        self->where = self->old_where;
    }
    if (this->block && self->size) {
        sizes[pid, this->block] = self->size;
        stacks[pid, this->block] = self->where;
        @bytes[self->where] = sum(self->size);
        @blocks[self->where] = sum(1);
    }
}

END
{
    setopt("aggskipzero");
    printa("%@d bytes in %@d blocks from%-4k\n", @bytes, @blocks);
    setopt("aggskipzero", "false");
}
