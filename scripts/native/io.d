/*
 * Bytes and time of reads, writes, syncs and opens, by file or peer.
 */
#pragma D tool native/io
#pragma D option quiet

self string kind, file, source;

syscall::read:entry, syscall::readv:entry, syscall::pread64:entry, syscall::preadv:entry, syscall::preadv2:entry,
syscall::recvfrom:entry, syscall::recvmsg:entry
{
    self->kind = "read";
    self->file = fds[arg0].fi_peer;
    self->start = timestamp;
}

syscall::write:entry, syscall::writev:entry, syscall::pwrite64:entry, syscall::pwritev:entry, syscall::pwritev2:entry,
syscall::sendto:entry, syscall::sendmsg:entry
{
    self->kind = "write";
    self->file = fds[arg0].fi_peer;
    self->start = timestamp;
}

syscall::fsync:entry, syscall::fdatasync:entry
{
    self->kind = "sync";
    self->file = fds[arg0].fi_peer;
    self->start = timestamp;
}

/* These move bytes between two descriptors, and count for both. */
syscall::sendfile:entry, syscall::splice:entry, syscall::copy_file_range:entry
{
    self->kind = "write";
    self->file = fds[probefunc == "sendfile" ? arg0 : arg2].fi_peer;
    self->source = fds[probefunc == "sendfile" ? arg1 : arg0].fi_peer;
    self->start = timestamp;
}

syscall::open:entry, syscall::openat:entry, syscall::openat2:entry
{
    self->kind = "open";
    self->start = timestamp;
}

/* A firing has one time, which is read here so that it leaves out the naming of the file. */
syscall::open:return, syscall::openat:return, syscall::openat2:return
/self->start && timestamp/
{
    if (arg0 >= 0)
        self->file = fds[arg0].fi_peer;
    else
        self->start = 0;
}

syscall::read:return, syscall::readv:return, syscall::pread64:return, syscall::preadv*:return,
syscall::recvfrom:return, syscall::recvmsg:return, syscall::sendto:return, syscall::sendmsg:return,
syscall::write:return, syscall::writev:return, syscall::pwrite*:return, syscall::sendfile:return,
syscall::fsync:return, syscall::fdatasync:return, syscall::splice:return, syscall::copy_file_range:return,
syscall::open:return, syscall::openat:return, syscall::openat2:return
/self->start/
{
    this->ns = timestamp - self->start;
    this->bytes = arg0 < 0 || self->kind == "open" ? 0 : arg0;
    @total[self->kind, self->file] = sum(this->ns);
    @longest[self->kind, self->file] = max(this->ns);
    @calls[self->kind, self->file] = count();
    @bytes[self->kind, self->file] = sum(this->bytes);
    self->start = 0;
}

syscall::sendfile:return, syscall::splice:return, syscall::copy_file_range:return
/this->ns/
{
    @total["read", self->source] = sum(this->ns);
    @longest["read", self->source] = max(this->ns);
    @calls["read", self->source] = count();
    @bytes["read", self->source] = sum(this->bytes);
}

END
{
    normalize(@total, 1000);
    normalize(@longest, 1000);
    printf("%12s %10s %10s %14s  %-5s  %s\n", "TOTAL_US", "MAX_US", "CALLS", "BYTES", "KIND", "FILE OR PEER");
    printa("%@12d %@10d %@10d %@14d  %-5s  %s\n", @total, @longest, @calls, @bytes);
}
