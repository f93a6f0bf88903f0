/* The probes of shop.c. `rdtrace -h` turns this file into a header. */

struct order {
    int id;
    int quantity;
    const char *item;
};

provider shop {
    /* An order has arrived. */
    probe order__start(struct order *order);

    /* An order has been priced, in cents. */
    probe order__done(const char *item, long price);
};
