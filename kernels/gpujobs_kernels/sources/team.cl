// A team is a run of neighbouring threads in a group, and its size is a power of two. The function defined here
// combines one value from each member. Every thread of the group must call it, and every member gets the result.

#define DEFINE_TEAM(name, type, combine)                                                            \
    INLINE type name(__local type* shared, type x, int member, int team) {                          \
        const int thread = get_local_id(0);                                                         \
        shared[thread] = x;                                                                         \
        barrier(CLK_LOCAL_MEM_FENCE);                                                               \
        for (int reach = team / 2; reach > 0; reach /= 2) {                                         \
            if (member < reach) shared[thread] = combine(shared[thread], shared[thread + reach]);   \
            barrier(CLK_LOCAL_MEM_FENCE);                                                           \
        }                                                                                           \
        x = shared[thread - member];                                                                \
        barrier(CLK_LOCAL_MEM_FENCE);                                                               \
        return x;                                                                                   \
    }
