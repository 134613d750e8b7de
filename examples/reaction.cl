// One step of the Gray-Scott reaction on a torus. A cell holds the amounts of two chemicals: x is fed in, and y eats it.
kernel void react(global const float2* now, global float2* next, float feed, float decay) {
    int column = get_global_id(0), row = get_global_id(1), columns = get_global_size(0), rows = get_global_size(1);
    float2 here = now[row * columns + column];
    float2 around = now[row * columns + (column + 1) % columns] + now[row * columns + (column + columns - 1) % columns]
                  + now[(row + 1) % rows * columns + column] + now[(row + rows - 1) % rows * columns + column];
    float eaten = here.x * here.y * here.y;
    float2 spread = (float2)(0.16f, 0.08f) * (around - 4 * here);
    next[row * columns + column] = here + spread + (float2)(feed * (1 - here.x) - eaten, eaten - (feed + decay) * here.y);
}
